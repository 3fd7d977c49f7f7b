//! What the faults make of a GPU at some moment.

use super::fault::Kind;
use super::hardware::Hardware;
use crate::report::Throttle;

#[derive(Clone, Copy, Debug, Default)]
pub struct Condition {
    pub busy: bool,
    pub hung: bool,
    pub lost: bool,
    pub remote_numa: bool,
    /// The share of its clocks that is left, and why.
    pub throttle: Option<(f64, Throttle)>,
    pub pcie_errors: u64,
    pub nvlink_errors: u64,
    pub fabric_degraded: bool,
    pub ecc_uncorrectable: bool,
    pub row_remap_failed: bool,
}

impl Condition {
    pub fn clock_share(&self) -> f64 {
        self.throttle.map_or(1.0, |(share, _)| share)
    }

    /// The share of the GPU's time that other work leaves to us.
    pub fn time_share(&self) -> f64 {
        if self.busy { 0.5 } else { 1.0 }
    }
}

impl Hardware {
    /// Every call asks this several times, and most machines have no fault.
    #[inline]
    pub fn condition(&self, gpu: usize, now: f64) -> Condition {
        match self.spec.faults.is_empty() {
            true => Condition::default(),
            false => self.apply_faults(gpu, now),
        }
    }

    fn apply_faults(&self, gpu: usize, now: f64) -> Condition {
        let mut condition = Condition::default();
        for kind in self.faults_of(gpu).filter(|kind| kind.onset() <= now) {
            match kind {
                Kind::Busy {} => condition.busy = true,
                Kind::RemoteNuma {} => condition.remote_numa = true,
                Kind::FabricDegraded {} => condition.fabric_degraded = true,
                Kind::EccUncorrectable {} => condition.ecc_uncorrectable = true,
                Kind::RowRemapFailed {} => condition.row_remap_failed = true,
                Kind::Hang { .. } => condition.hung = true,
                Kind::Lost { .. } => condition.lost = true,
                Kind::Throttle { share, reason, .. } => {
                    let reason = reason.unwrap_or(Throttle::HardwareThermal);
                    condition.throttle = Some((share.0, reason));
                }
                Kind::PcieErrors { per_second } => {
                    condition.pcie_errors = (per_second.0 * now) as u64;
                }
                Kind::NvlinkErrors { per_second } => {
                    condition.nvlink_errors = (per_second.0 * now) as u64;
                }
                _ => {}
            }
        }
        condition
    }
}
