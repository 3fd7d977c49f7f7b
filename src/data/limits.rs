//! `data/limits.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use crate::report::PcieLink;

// A test proves that the file parses, so the default is never used.
pub static LIMITS: LazyLock<Limits> =
    LazyLock::new(|| toml::from_str(include_str!("../../data/limits.toml")).unwrap_or_default());

macro_rules! tables {
    ($($table:ident: $type:ident { $($key:ident: $value:ty),* $(,)? })*) => {
        #[derive(Default, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct Limits { $(pub $table: $type,)* }

        $(
            #[derive(Default, Deserialize)]
            #[serde(deny_unknown_fields)]
            pub struct $type { $(pub $key: $value,)* pub source: String }
        )*
    };
}

tables! {
    copy: CopyLimits {
        launch_seconds: f64, launch_never_low: f64, launch_unjudged: f64, above_ceiling: f64,
        filling_mib: u64,
        ordinary_mib: u64,
    }
    cache: CacheLimits {
        certain: f64, possible: f64, largest_l2_mib: f64, unknown: f64, partly: f64,
        largest_l1_kib: u64,
    }
    latency: LatencyLimits {
        host: f64, peer: f64, memory: f64, comparable: f64, translated_mib: u64,
    }
    comparable: ComparableLimits {
        part: usize, nvlink_part: usize, clearly_below: f64, lagging_peers: usize, one_tier: f64,
        same_cause: f64,
    }
    host: HostLimits {
        least_share: f64, cached_copy_mib: u64, cpu_read: f64, other_socket: f64, busy_threads: u32,
        remote_share: f64, numa_gain: f64, shared: f64, alone: f64, cpu_lead: f64, one_sided: f64,
        other_engine: f64,
    }
    repeat: RepeatLimits { fallen_samples: usize, more_samples: usize, least_seconds: f64, agrees: f64 }
    pcie: PcieLimits {
        usual_payload: u32, kernel_payload: u32, hidden_share: f64, filled: f64,
        least_plausible: PcieLink, fastest: PcieLink,
    }
    product: ProductLimits {
        least_share: f64, wider_bus: f64, hbm_bus_bits: u32, nvlink_filled: f64, mesh_gpus: usize,
        mesh_total: f64, whole_board: usize,
    }
    busy: BusyLimits { preempted_share: f64, utilisation_percent: u32, held_mib: u64 }
    clocks: ClockLimits { sm_share: f64, memory_share: f64 }
    counters: CounterLimits {
        warning_growth: u64, pcie_replays: Growth, nvlink_recoveries: Growth,
        nvlink_replays: Growth, nvlink_crc_errors: Growth, nvlink_effective_ber: f64,
    }
    xid: XidLimits {
        hardware: Vec<u32>, nvlink: Vec<u32>, fatal_sxids: Vec<u32>, sets_recovery_action: Vec<u32>,
    }
    setup: SetupLimits { shared_memory_mib: u64, locked_memory_mib: u64 }
    sweep: SweepLimits {
        fall: f64, latency_step: f64, plateau: f64, spreads: f64, least_sure: f64,
    }
    drift: DriftLimits { share: f64, lasting_rounds: usize }
    collective: CollectiveLimits {
        smallest_mib: u64, nvlink_payload: f64, beyond_ring: f64, ring: f64, nvls: f64,
        rack_nvls: f64, pcie: f64, firm_ranks: usize, loose: f64, usual_latency: Latency,
        most_latency: Latency, flat_seconds: f64, flat_gain: f64,
    }
    stall: StallLimits { ratio: f64, least_us: f64 }
    curve: CurveLimits {
        far_below: f64, lasting: f64, stalled: f64, stall_seconds: f64, least_seconds: f64,
        like_runs: usize,
    }
    retired: RetiredLimits { pages: u32 }
    cold: ColdLimits { share: f64 }
    network: NetworkLimits {
        payload: f64, pcie_share: f64, like: f64, far_below: f64, usual: f64, fault: f64, all_slow: f64,
        nic_gbit: Vec<f64>, least_infiniband_gbit: f64, least_message_kib: u64,
        without_gpudirect: f64, other_traffic: f64, cpu_loss: f64, like_wait: f64, congested: usize,
        usual_latency: Latency, most_latency: Latency,
        fault_counters: BTreeMap<String, Growth>, warning_counters: BTreeMap<String, Growth>,
    }
    compare: CompareLimits {
        change: f64, wandering: f64, small: f64, other_method: f64, small_mib: u64,
        standard_errors: f64, collapse: f64, fleet_caution: f64, rounding: f64,
    }
}

/// The part of a collective's time that does not grow with its size.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Latency {
    fixed_us: f64,
    per_rank_us: f64,
}

impl Latency {
    pub fn seconds(self, ranks: usize) -> f64 {
        (self.fixed_us + self.per_rank_us * ranks as f64) * 1e-6
    }
}

/// How much an error counter must grow.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Growth {
    least: u64,
    per_second: f64,
}

impl Growth {
    pub fn is_reached(self, grown: u64, seconds: f64) -> bool {
        grown >= self.least && grown as f64 >= self.per_second * seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_has_every_limit_and_a_source_for_each_table() {
        let limits = toml::from_str::<Limits>(include_str!("../../data/limits.toml"));
        assert_eq!(limits.err(), None);
    }
}
