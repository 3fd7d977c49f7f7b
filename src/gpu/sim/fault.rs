//! The faults that a machine file can inject.

use serde::Deserialize;

use super::values::{Amount, End, Generation, Lanes, OnlyEngine, Share, UpTo, Within};
use crate::catalog::Engine;
use crate::report::Throttle;

#[derive(Debug, Deserialize)]
pub struct Fault {
    pub gpu: usize,
    #[serde(flatten)]
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Kind {
    PcieWidth {
        lanes: Lanes,
        #[serde(default)]
        hop: usize,
    },
    PcieGeneration {
        generation: Generation,
        #[serde(default)]
        hop: usize,
    },
    NvlinkDown {
        links: Within<1, 64>,
    },
    RemoteNuma {},
    Busy {},
    Throttle {
        #[serde(default = "half")]
        share: Share,
        reason: Option<Throttle>,
        #[serde(default)]
        after_seconds: f64,
    },
    NoPeerAccess {
        peer: Option<usize>,
    },
    Corrupt {
        path: Option<FaultPath>,
        peer: Option<usize>,
        engine: Option<OnlyEngine>,
        offset: Option<u64>,
    },
    Slow {
        #[serde(default = "half")]
        share: Share,
        path: Option<FaultPath>,
        peer: Option<usize>,
        engine: Option<OnlyEngine>,
        #[serde(default)]
        after_seconds: f64,
    },
    Hang {
        #[serde(default)]
        after_seconds: f64,
    },
    Lost {
        #[serde(default)]
        after_seconds: f64,
    },
    PcieErrors {
        per_second: Amount,
    },
    NvlinkErrors {
        per_second: Amount,
    },
    DriverError {
        call: u64,
    },
    FabricDegraded {},
    EccUncorrectable {},
    RowRemapFailed {},
    Xid {
        code: Within<1, 999>,
    },
    NicDown {},
    NicSilent {},
    NicRate {
        gbit: Amount,
    },
    NicSlow {
        share: Share,
    },
    NicErrors {
        per_second: Amount,
    },
    CpuWait {
        share: Share,
    },
    NoGpudirect {},
    TcpFallback {},
    LeafSlow {
        share: Share,
    },
}

impl Kind {
    /// The time at which the fault sets in.
    pub fn onset(self) -> f64 {
        match self {
            Self::Throttle { after_seconds, .. }
            | Self::Slow { after_seconds, .. }
            | Self::Hang { after_seconds }
            | Self::Lost { after_seconds } => after_seconds,
            _ => 0.0,
        }
    }
}

fn half() -> Share {
    UpTo(0.5)
}

/// Some of a GPU's paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FaultPath {
    Memory,
    Host,
    ToDevice,
    ToHost,
    Peer,
}

impl Fault {
    /// Whether data that goes from one end to the other takes a path that this fault covers.
    pub fn covers(&self, from: End, to: End, used: Engine) -> bool {
        let (Kind::Corrupt {
            path, peer, engine, ..
        }
        | Kind::Slow {
            path, peer, engine, ..
        }) = self.kind
        else {
            return false;
        };
        let own = End::Gpu(self.gpu);
        let other = if from == own { to } else { from };
        let on_path = path.is_none_or(|path| match path {
            FaultPath::Memory => from == to,
            FaultPath::Host => other == End::Host,
            FaultPath::ToDevice => from == End::Host,
            FaultPath::ToHost => to == End::Host,
            FaultPath::Peer => other != End::Host && from != to,
        });
        (from == own || to == own)
            && on_path
            && peer.is_none_or(|peer| other == End::Gpu(peer))
            && OnlyEngine::admits(engine, used)
    }
}
