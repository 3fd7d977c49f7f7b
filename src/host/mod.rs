//! What Linux says about this host, and memory from it. Nothing here calls CUDA or NVML.

mod buffer;
pub(crate) mod bus;
mod describe;
pub(crate) mod files;
mod free_memory;
mod heap;
mod kernel_log;
mod load;
mod nic;
pub(crate) mod numa;
mod pages;
pub(crate) mod pci;

pub use buffer::{BufferError, HostMemory};
pub use describe::describe;
pub(crate) use describe::read;
pub use free_memory::free_memory;
pub use heap::keep_freed_memory;
pub use kernel_log::{parse as parse_xid, starts_driver, xids};
pub(crate) use load::CpuWait;
pub use nic::{nearest_nics, nics, read_nics};
