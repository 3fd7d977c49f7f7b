//! One GPU as NVML and sysfs see it.

use std::sync::OnceLock;

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{
    Clock, ComputeMode, GpuVirtualizationMode, TemperatureSensor,
};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::MemoryInfo;

use super::links::Links;
use super::nvml::{self, Device};
use super::pcie::PciePath;
use super::{fabric, inspection};
use crate::gpu::Inspection;
use crate::host;
use crate::host::files::Dir;
use crate::report::{Gpu, Identity, Reading, Throttle, Virtualisation};

pub struct Sensors {
    /// The whole GPU.
    device: Option<Device>,
    /// Whose memory and processes are in our way: the GPU's, or those of our MIG instance.
    share: Option<Device>,
    mig: Option<bool>,
    virtualisation: Option<Virtualisation>,
    pcie: PciePath,
    identity: OnceLock<Identity>,
    links: OnceLock<Links>,
}

impl Sensors {
    pub fn new(uuid: &str, pci_address: &str) -> Self {
        let nvml = nvml::library().ok();
        let device = nvml.and_then(|nvml| {
            let by_address = |_| nvml.device_by_pci_bus_id(pci_address);
            nvml.device_by_uuid(uuid).or_else(by_address).ok()
        });
        let mig = device.as_ref().and_then(|device| match device.mig_mode() {
            Ok(mode) => Some(mode.current != 0),
            Err(NvmlError::NotSupported) => Some(false),
            Err(_) => None,
        });
        let share = match mig {
            // CUDA gives the instance's UUID, but not its prefix.
            Some(true) => {
                nvml.and_then(|nvml| nvml.device_by_uuid(uuid.replace("GPU-", "MIG-")).ok())
            }
            // SAFETY: the handle is this library's, and stays valid for the whole process.
            _ => device
                .as_ref()
                .map(|gpu| unsafe { Device::new(gpu.handle(), gpu.nvml()) }),
        };
        let virtualisation = device.as_ref().and_then(virtualisation);
        let emulated = host::describe().virtual_machine == Some(true)
            || virtualisation.is_some_and(|mode| mode != Virtualisation::None);
        Self {
            device,
            share,
            mig,
            virtualisation,
            pcie: PciePath::new(Dir::root(), pci_address, emulated),
            identity: OnceLock::new(),
            links: OnceLock::new(),
        }
    }

    fn ask<T>(&self, question: impl FnOnce(&Device) -> Result<T, NvmlError>) -> Option<T> {
        question(self.device.as_ref()?).ok()
    }

    fn links(&self) -> &Links {
        let read = || self.device.as_ref().map_or_default(Links::of);
        self.links.get_or_init(read)
    }

    /// The CPUs near the GPU that this process may use. Empty if unknown.
    pub fn cpus(&self) -> Vec<usize> {
        self.pcie.cpus()
    }

    /// Adds what CUDA does not tell.
    pub fn describe(&self, gpu: &mut Gpu) {
        let device = self.device.as_ref();
        gpu.max_sm_clock_mhz = self
            .ask(|gpu| gpu.max_clock_info(Clock::SM))
            .or(gpu.max_sm_clock_mhz);
        gpu.mig = self.mig;
        gpu.virtualisation = self.virtualisation;
        gpu.confidential_computing = device.and_then(nvml::confidential_computing);
        gpu.compute_prohibited = self
            .ask(Device::compute_mode)
            .map(|mode| mode == ComputeMode::Prohibited);
        self.pcie.describe(device, gpu);
        // A share of a GPU is not told about links that it may still use.
        let hides_links = self.virtualisation == Some(Virtualisation::Vgpu);
        let nvlinks = self.links().nvlinks.clone();
        gpu.nvlinks = nvlinks.filter(|links| !(hides_links && links.is_empty()));
        gpu.c2c_rate = self.links().c2c_rate;
        gpu.c2c_links = self.links().c2c_links;
        gpu.fabric = device.and_then(fabric::read);
    }

    /// Everything but the time, the load and the preempted share. What sinks at idle comes first.
    pub fn read(&self, we_hold_a_context: bool) -> Reading {
        let device = self.device.as_ref();
        let pcie = self.pcie.read(device);
        let nvlink_errors = || {
            let (device, fields) = (device?, &self.links().error_fields);
            fields.read(|wanted| nvml::fields(device, wanted))
        };
        let mut reading = Reading {
            sm_clock_mhz: self.ask(|gpu| gpu.clock_info(Clock::SM)),
            memory_clock_mhz: self.ask(|gpu| gpu.clock_info(Clock::Memory)),
            throttle: self.ask(Device::current_throttle_reasons).map(throttles),
            temperature_celsius: self.ask(|gpu| gpu.temperature(TemperatureSensor::Gpu)),
            utilisation_percent: self.ask(Device::utilization_rates).map(|rates| rates.gpu),
            fabric_problems: (device.and_then(fabric::read)).and_then(|fabric| fabric.problems),
            ..pcie
        };
        if let Some((counters, total)) = nvlink_errors() {
            (reading.nvlink, reading.nvlink_errors) = (Some(counters), total);
        }
        if let Some(share) = &self.share {
            let (processes, own) = (nvml::compute_processes(share), std::process::id());
            let listed = processes.as_ref().is_some_and(|ids| ids.contains(&own));
            reading.other_processes =
                processes.map(|ids| others(&ids, we_hold_a_context || listed));
            if !(we_hold_a_context || listed) {
                reading.used_memory_bytes = share.memory_info().ok().map(held_by_programs);
            }
        }
        reading
    }

    pub fn inspect(&self) -> Inspection {
        let device = self.device.as_ref();
        let identity = || device.map_or_default(inspection::identity);
        let mut error_state = device.map_or_default(inspection::error_state);
        if error_state.lost.is_none() && self.pcie.has_left_the_bus() {
            error_state.lost = Some(true);
        }
        Inspection {
            identity: self.identity.get_or_init(identity).clone(),
            error_state,
        }
    }
}

fn virtualisation(device: &Device) -> Option<Virtualisation> {
    Some(match device.virtualization_mode().ok()? {
        GpuVirtualizationMode::PassThrough => Virtualisation::Passthrough,
        GpuVirtualizationMode::Vgpu => Virtualisation::Vgpu,
        // The other modes are those of a hypervisor, which sees the real machine.
        _ => Virtualisation::None,
    })
}

/// Without the driver's own reserve, whether or not it counts that as used.
fn held_by_programs(memory: MemoryInfo) -> u64 {
    let taken = memory.total.saturating_sub(memory.free);
    taken.saturating_sub(memory.reserved).min(memory.used)
}

/// In a container we are listed under an id that we cannot know, so this goes by number.
fn others(listed: &[u32], we_are_one: bool) -> u32 {
    (listed.len() as u32).saturating_sub(we_are_one.into())
}

fn throttles(reasons: ThrottleReasons) -> Vec<Throttle> {
    let meanings = [
        (
            ThrottleReasons::APPLICATIONS_CLOCKS_SETTING,
            Throttle::ClockSetting,
        ),
        (ThrottleReasons::SW_POWER_CAP, Throttle::PowerCap),
        (
            ThrottleReasons::SW_THERMAL_SLOWDOWN,
            Throttle::SoftwareThermal,
        ),
        (
            ThrottleReasons::HW_THERMAL_SLOWDOWN,
            Throttle::HardwareThermal,
        ),
        (
            ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN,
            Throttle::PowerBrake,
        ),
        (ThrottleReasons::HW_SLOWDOWN, Throttle::HardwareSlowdown),
        (ThrottleReasons::SYNC_BOOST, Throttle::SyncBoost),
    ];
    let active = meanings
        .into_iter()
        .filter(|(bit, _)| reasons.contains(*bit));
    active.map(|(_, throttle)| throttle).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn we_are_never_the_other_process() {
        assert_eq!(
            [others(&[], true), others(&[7], true), others(&[7, 8], true)],
            [0, 0, 1]
        );
        assert_eq!(others(&[7], false), 1);
    }

    #[test]
    fn the_drivers_reserve_is_nobodys_memory() {
        for used in [5, 621] {
            let (total, reserved, free) = (1000, 616, 379);
            assert_eq!(
                held_by_programs(MemoryInfo {
                    free,
                    reserved,
                    version: 0,
                    total,
                    used
                }),
                5
            );
        }
    }

    #[test]
    fn idleness_is_no_throttle() {
        assert_eq!(throttles(ThrottleReasons::from_bits_truncate(0x1)), []);
        let hot = throttles(ThrottleReasons::from_bits_truncate(0x49));
        assert_eq!(hot, [Throttle::HardwareThermal, Throttle::HardwareSlowdown]);
    }
}
