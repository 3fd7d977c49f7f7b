//! Loads the embedded PTX, and launches its kernels by name.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::sync::LazyLock;

use cudarc::driver::sys::{CUfunction, CUstream};

use super::driver::{Driver, out};
use super::misuse;
use crate::gpu::{GpuError, unavailable};

pub(super) const PORTABLE: &str = include_str!("../../../kernels/portable.ptx");
const HOPPER: &str = include_str!("../../../kernels/hopper.ptx");

/// On sm_120, a bulk load that names the cluster's shared memory becomes a slow call that takes
/// gigabytes of stack. Naming the block's needs PTX 8.6, which every driver for those GPUs has.
pub(super) fn hopper(compute_capability: Option<(u32, u32)>) -> &'static str {
    static WITHOUT_CLUSTER: LazyLock<String> = LazyLock::new(|| {
        (HOPPER.replace("\n.version 8.1\n", "\n.version 8.6\n"))
            .replace(".shared::cluster.global", ".shared::cta.global")
    });
    match compute_capability {
        Some((12.., _)) => &WITHOUT_CLUSTER,
        _ => HOPPER,
    }
}

/// A kernel with its grid and its parameters.
pub(super) struct Launch {
    pub kernel: &'static str,
    pub blocks: u64,
    pub threads: u32,
    pub parameters: Vec<u64>,
}

pub(super) struct Kernels {
    driver: &'static Driver,
    functions: HashMap<&'static str, CUfunction>,
}

impl Kernels {
    /// Loads every kernel of the modules now, because loading one behind a gate would deadlock.
    pub fn load(driver: &'static Driver, modules: &[&'static str]) -> Result<Self, GpuError> {
        let mut functions = HashMap::new();
        for ptx in modules {
            let image = CString::new(*ptx).map_err(misuse)?;
            // SAFETY: `out` gives a valid pointer, and the image is a C string.
            let module =
                out(|module| unsafe { driver.cuModuleLoadData(module, image.as_ptr().cast()) })?;
            for kernel in kernel_names(ptx) {
                let name = CString::new(kernel).map_err(misuse)?;
                // SAFETY: likewise, and modules are never unloaded.
                let function = out(|function| unsafe {
                    driver.cuModuleGetFunction(function, module, name.as_ptr())
                })?;
                // Asking about a function makes a lazy driver finish loading it.
                // SAFETY: `out` gives a valid pointer.
                out(|blocks| unsafe {
                    driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, 1, 0)
                })?;
                functions.insert(kernel, function);
            }
        }
        Ok(Self { driver, functions })
    }

    /// # Safety
    /// The parameters must be the kernel's own, and their memory must outlive its run.
    pub unsafe fn launch(&self, mut launch: Launch, stream: CUstream) -> Result<(), GpuError> {
        let function = *self.functions.get(launch.kernel).ok_or_else(|| {
            let message = format!(
                "{} needs compute capability 9.0 and driver 530",
                launch.kernel
            );
            unavailable(message)
        })?;
        let blocks = u32::try_from(launch.blocks.max(1)).map_err(misuse)?;
        let mut pointers: Vec<*mut c_void> = (launch.parameters.iter_mut())
            .map(|parameter| std::ptr::from_mut(parameter).cast())
            .collect();
        let (pointers, extra) = (pointers.as_mut_ptr(), std::ptr::null_mut());
        let threads = launch.threads;
        // SAFETY: the driver copies the parameters before it returns; the caller vouches for them.
        unsafe {
            (self.driver).cuLaunchKernel(
                function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, extra,
            )
        }
    }
}

fn kernel_names(ptx: &str) -> impl Iterator<Item = &str> {
    ptx.lines()
        .filter_map(|line| line.strip_circumfix(".visible .entry ", '('))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sm_120_loads_in_bulk_without_naming_the_cluster() {
        let ptx = hopper(Some((12, 0)));
        assert!(ptx.contains("\n.version 8.6\n") && !ptx.contains("shared::cluster"));
        assert_eq!(hopper(Some((10, 0))), HOPPER);
    }

    #[test]
    fn every_kernel_is_found_and_takes_only_64_bit_parameters() {
        for ptx in [PORTABLE, HOPPER] {
            assert_eq!(kernel_names(ptx).count(), ptx.matches(".entry").count());
            let declarations = ptx
                .lines()
                .filter(|line| line.starts_with("\t.param ") && line.contains("_param_"));
            assert!(declarations.clone().count() > 0);
            assert!(declarations.clone().all(|line| line.contains(".u64")));
        }
    }
}
