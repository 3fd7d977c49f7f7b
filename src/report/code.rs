//! Every code of a finding, with its effect on the verdict. `docs/findings.md` explains them.

use super::{Confidence, Finding, Severity, Verdict};

/// What a code adds to its severity. Any fault gives exit code 1, and information never counts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Plain,
    /// As a fault, it gives the verdict `failed`.
    Fails,
    /// As a warning, it leaves the run without a verdict.
    Blocks,
    /// The same, unless its cause is confirmed.
    BlocksUnconfirmed,
}

macro_rules! codes {
    ($($code:ident $name:literal $effect:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Code { $($code,)* }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$code,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$code => $name,)* }
            }

            fn effect(self) -> Effect {
                match self { $(Self::$code => Effect::$effect,)* }
            }

            /// `None` for a code of another version.
            pub fn of(finding: &Finding) -> Option<Self> {
                match &finding.code[..] {
                    $($name => Some(Self::$code),)*
                    _ => None,
                }
            }
        }
    };
}

// Findings of the same severity are listed in this order.
codes! {
    NoGpu "no-gpu" Blocks,
    DriverMissing "driver-missing" Blocks,
    DriverMismatch "driver-mismatch" Blocks,
    DeviceFiles "device-files" Blocks,
    GpusHidden "gpus-hidden" Blocks,
    CudaStart "cuda-start" Blocks,
    GpuSilent "gpu-silent" Fails,
    Lost "lost" Fails,
    Hang "hang" Fails,
    Corrupt "corrupt" Fails,
    NetworkError "network-error" Fails,
    Error "error" Fails,
    Failure "failure" Fails,
    GpusMissing "gpus-missing" Blocks,
    FabricManager "fabric-manager" Plain,
    FabricDegraded "fabric-degraded" Plain,
    RowRemapFailed "row-remap-failed" Plain,
    EccUncorrectable "ecc-uncorrectable" Plain,
    NeedsReset "needs-reset" Plain,
    Xid "xid" Plain,
    ComputeMode "compute-mode" Blocks,
    ImexMissing "imex-missing" Blocks,
    Interrupted "interrupted" Blocks,
    TimeLimit "time-limit" Blocks,
    NoConnection "no-connection" Blocks,
    Unmeasured "unmeasured" Blocks,
    Busy "busy" Blocks,
    PcieWidth "pcie-width" Blocks,
    PcieGeneration "pcie-generation" Blocks,
    NvlinkDown "nvlink-down" Plain,
    NvlinkRate "nvlink-rate" Plain,
    C2cRate "c2c-rate" Plain,
    MemoryClock "memory-clock" Plain,
    NoPeerAccess "no-peer-access" Blocks,
    RemoteNuma "remote-numa" BlocksUnconfirmed,
    Throttle "throttle" Plain,
    AcsRedirect "acs-redirect" Plain,
    SlowMemory "slow-memory" Plain,
    SlowHostLink "slow-host-link" Plain,
    SlowPeerLink "slow-peer-link" Plain,
    SlowHostMemory "slow-host-memory" BlocksUnconfirmed,
    NicDown "nic-down" Blocks,
    NicsMissing "nics-missing" Blocks,
    NicRate "nic-rate" Plain,
    NicPcie "nic-pcie" Plain,
    NicSilent "nic-silent" Plain,
    SlowNic "slow-nic" Plain,
    NicErrors "nic-errors" Plain,
    TcpFallback "tcp-fallback" Plain,
    NoGpudirect "no-gpudirect" Plain,
    SlowSwitch "slow-switch" Plain,
    SlowRoute "slow-route" Plain,
    SlowNetwork "slow-network" Blocks,
    CpuWait "cpu-wait" Blocks,
    NetworkUnclear "network-unclear" Blocks,
    NetworkCongested "network-congested" Plain,
    CollectiveSlow "collective-slow" Plain,
    CollectiveCollapse "collective-collapse" Blocks,
    CollectiveConfig "collective-config" Plain,
    CollectiveMinimum "collective-minimum" Plain,
    Regression "regression" Blocks,
    Outlier "outlier" Blocks,
    PeerAccessLost "peer-access-lost" Blocks,
    Incomplete "incomplete" Blocks,
    Unreadable "unreadable" Blocks,
    Drift "drift" Plain,
    CollectiveStall "collective-stall" Plain,
    LinkErrors "link-errors" Plain,
    SizeKnee "size-knee" Plain,
    SlowBothWays "slow-both-ways" Plain,
    Asymmetry "asymmetry" Plain,
    HighLatency "high-latency" Plain,
    AboveCeiling "above-ceiling" Blocks,
    LinkUnknown "link-unknown" Blocks,
    NoNvlink "no-nvlink" Blocks,
    Unconfirmed "unconfirmed" Blocks,
    NetworkUnchecked "network-unchecked" Blocks,
    Unjudged "unjudged" Blocks,
    Unchecked "expectation-unchecked" Blocks,
    StandIn "stand-in" Blocks,
    FabricCliques "fabric-cliques" Plain,
    ShmSmall "shm-small" Plain,
    MemlockLow "memlock-low" Plain,
    CollectiveNormal "collective-normal" Plain,
    CollectiveUnjudged "collective-unjudged" Plain,
    CollectiveOneRank "collective-one-rank" Plain,
    SharedHostPath "shared-host-path" Plain,
    PeerTiers "peer-tiers" Plain,
    PcieLimit "pcie-limit" Plain,
    Cache "cache" Plain,
    SmallBuffer "small-buffer" Blocks,
    Restricted "restricted" Plain,
    NoCeiling "no-ceiling" Plain,
    Wsl "wsl" Plain,
    Better "better" Plain,
    TestsMissing "tests-missing" Plain,
}

impl Code {
    /// Whether it is about NICs, or about what lies between them.
    pub fn is_of_network(self) -> bool {
        (Self::NicDown..=Self::NetworkCongested).contains(&self)
    }
}

impl Finding {
    /// The verdict of a run that has this finding alone.
    pub fn verdict(&self) -> Verdict {
        let is_confirmed = self.confidence == Confidence::Confirmed;
        match (self.severity, Code::of(self).map(Code::effect)) {
            (Severity::Fault, Some(Effect::Fails)) => Verdict::Failed,
            (Severity::Fault, _) => Verdict::Degraded,
            (Severity::Warning, Some(Effect::Blocks)) => Verdict::Inconclusive,
            (Severity::Warning, Some(Effect::BlocksUnconfirmed)) if !is_confirmed => {
                Verdict::Inconclusive
            }
            _ => Verdict::Healthy,
        }
    }
}

impl Verdict {
    /// The gravest verdict of any of these findings.
    pub fn of<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Self {
        let verdicts = findings.into_iter().map(Finding::verdict);
        (verdicts.max_by_key(|verdict| verdict.gravity())).unwrap_or(Self::Healthy)
    }

    pub fn gravity(self) -> u8 {
        match self {
            Self::Healthy => 0,
            Self::Inconclusive => 1,
            Self::Degraded => 2,
            Self::Failed => 3,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_explains_every_code_and_no_other() {
        let rows = include_str!("../../docs/findings.md").lines();
        let rows = rows.filter_map(|row| row.strip_prefix("| `")?.split_once("` |"));
        let rows = rows.filter(|(_, rest)| rest.trim_start().starts_with(['0', '1', '3']));
        let mut explained = Vec::from_iter(rows.map(|(code, _)| code));
        let mut codes = Vec::from_iter(Code::ALL.iter().map(|code| code.name()));
        explained.sort_unstable();
        codes.sort_unstable();
        assert_eq!(explained, codes);
    }
}
