//! The check of the network: traffic between pairs of GPUs, each through its own NICs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Health;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Network {
    /// The oldest among the ranks.
    pub nccl_version: Option<u32>,
    /// In the order of their GPUs.
    pub endpoints: Vec<Endpoint>,
    /// In the order in which they ran.
    pub pairs: Vec<NetworkPair>,
}

impl Network {
    /// The place of a GPU's endpoint.
    pub fn index_of(&self, gpu: usize) -> Option<usize> {
        self.endpoints.binary_search_by_key(&gpu, |it| it.gpu).ok()
    }

    pub fn endpoint(&self, gpu: usize) -> Option<&Endpoint> {
        self.endpoints.get(self.index_of(gpu)?)
    }
}

/// A GPU with the NICs through which it sends.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Endpoint {
    pub gpu: usize,
    /// The same for NICs that have the same place in their hosts.
    pub rail: usize,
    #[serde(flatten)]
    pub connection: Connection,
    /// Why it could not take part, or not to the end.
    pub error: Option<String>,
    /// What the check sent through its NICs.
    pub sent_bytes: u64,
    /// What those NICs counted meanwhile, in the busier direction.
    pub counted_bytes: Option<u64>,
    /// The best of its pairs, in GB/s each way.
    pub rate: Option<f64>,
    /// What its NICs can carry, after protocol overhead.
    pub ceiling: Option<f64>,
    pub health: Option<Health>,
}

/// What NCCL chose, as its log tells.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Connection {
    /// `IB`, which includes RoCE; `Socket`; or a plugin's name.
    pub transport: Option<String>,
    pub nics: Vec<String>,
    /// The NIC reaches the GPU's memory directly.
    pub gpudirect: Option<bool>,
    /// For `Socket`: why NCCL found no RDMA.
    pub without_rdma: Option<String>,
}

impl Connection {
    pub const SOCKET: &str = "Socket";

    pub fn is_socket(&self) -> bool {
        self.transport.as_deref() == Some(Self::SOCKET)
    }
}

/// An all_reduce between two GPUs. Its bus bandwidth is the rate on their NICs, each way at once.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NetworkPair {
    /// From 1. The pairs of a round share no GPU.
    pub round: usize,
    pub gpus: [usize; 2],
    /// The pair was chosen because of earlier results.
    pub follow_up: bool,
    /// Only pairs of one host were running.
    pub alone: bool,
    pub size: Option<u64>,
    /// GB/s.
    pub rate: Option<f64>,
    /// For each GPU, the largest share of the loops' time for which a thread of NCCL waited for a CPU.
    pub cpu_wait: Option<[f64; 2]>,
    pub failure: Option<PairFailure>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PairFailure {
    pub kind: PairFailureKind,
    pub message: String,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum PairFailureKind {
    /// NCCL did not get as far as sending, which says nothing about the NICs.
    Setup,
    NoTraffic,
    WrongData,
}

/// Traffic between a NIC of the host and one elsewhere, without NCCL.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NicTransfer {
    pub nic: Option<String>,
    /// Each cell holds the sum of both directions.
    pub both_ways: bool,
}
