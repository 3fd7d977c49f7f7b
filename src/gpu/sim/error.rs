//! The errors of the simulated driver.

use std::time::Duration;

use crate::gpu::{ErrorKind, GpuError};

pub type Outcome<T> = Result<T, GpuError>;

pub fn refusal(reason: &str) -> GpuError {
    GpuError::new(ErrorKind::Driver, format!("simulated driver: {reason}"))
}

pub fn hang(timeout: Duration) -> GpuError {
    GpuError::new(ErrorKind::Hang, format!("no progress within {timeout:?}"))
}

pub fn ensure(condition: bool, otherwise: &str) -> Outcome<()> {
    condition.ok_or_else(|| refusal(otherwise))
}
