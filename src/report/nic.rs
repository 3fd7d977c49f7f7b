//! Network ports: what they are, which GPU they are near, and their counters.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{PcieHop, PcieLink};

/// One port of a network adapter, as the run began.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Nic {
    /// The RDMA device, such as `mlx5_0`, or else the network interface.
    pub name: String,
    /// Of an RDMA device, from 1.
    pub port: Option<u32>,
    pub kind: NicKind,
    pub state: Option<PortState>,
    /// As the kernel says it, such as `LinkUp`, `Polling` or `Disabled`.
    pub physical_state: Option<String>,
    /// What the link trained at, in Gb/s. A port without a link has none.
    pub rate_gbit: Option<f64>,
    /// The adapter's type, such as `MT4129`, or else its PCI vendor and device.
    pub model: Option<String>,
    pub firmware: Option<String>,
    /// The node GUID, or else the MAC address. The serial number would need root.
    pub guid: Option<String>,
    pub pci_address: Option<String>,
    /// The limit of the adapter itself.
    pub pcie_max: Option<PcieLink>,
    /// The links from the adapter up to the root port.
    pub pcie_path: Vec<PcieHop>,
    /// What each of those has trained to.
    pub pcie_hops: Vec<Option<PcieLink>>,
    /// The node of the nearest host memory.
    pub numa_node: Option<u32>,
    pub netdev: Option<String>,
    /// Those of the interface, or of its bond.
    pub ip_addresses: Vec<String>,
    /// A VM cannot tell.
    pub virtual_function: Option<bool>,
    /// The bond that the port is part of.
    pub bond: Option<String>,
}

impl Nic {
    /// Unique within a host: `mlx5_0`, or `mlx4_0:2` for a later port.
    pub fn id(&self) -> String {
        match self.port {
            Some(port @ 2..) => format!("{}:{port}", self.name),
            _ => self.name.clone(),
        }
    }

    pub fn is_active(&self) -> bool {
        self.state == Some(PortState::Active)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum NicKind {
    Infiniband,
    Roce,
    Efa,
    Slingshot,
    /// Such as iWARP.
    OtherRdma,
    /// Without RDMA.
    #[default]
    Ethernet,
}

impl std::fmt::Display for NicKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Infiniband => "InfiniBand",
            Self::Roce => "RoCE",
            Self::Efa => "EFA",
            Self::Slingshot => "Slingshot",
            Self::OtherRdma => "RDMA",
            Self::Ethernet => "Ethernet",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum PortState {
    Down,
    /// The link is up, but no subnet manager has set up the port.
    Init,
    Armed,
    Active,
}

impl PortState {
    /// From the kernel's word for it, or `ibstat`'s.
    pub fn named(word: &str) -> Option<Self> {
        match &*word.to_ascii_lowercase() {
            "down" => Some(Self::Down),
            "init" | "initializing" => Some(Self::Init),
            "armed" => Some(Self::Armed),
            "active" | "active_defer" => Some(Self::Active),
            _ => None,
        }
    }

    /// The Gb/s at the start of a text such as `400 Gb/sec (4X NDR)`. A port that is down shows a
    /// placeholder, such as 10 or 40.
    pub fn rate_gbit(state: Option<Self>, text: &str) -> Option<f64> {
        let rate = text.split(' ').next()?.parse().ok()?;
        (state != Some(Self::Down) && (1.0..1e5).contains(&rate)).then_some(rate)
    }
}

/// One of the NICs that are wired nearest to a GPU, whether or not it works.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NearNic {
    /// Its name, with `:2` for a second port.
    pub nic: String,
    pub distance: Option<NicDistance>,
    /// NCCL would take it: it is active, and none of the GPU's other nearest NICs is faster.
    pub preferred: bool,
}

/// Nearest first, with the names of `nvidia-smi topo -m`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum NicDistance {
    /// PIX.
    SameSwitch,
    /// PXB: several PCIe switches, but no CPU.
    SeveralSwitches,
    /// PHB or NODE: through the CPU.
    SameNode,
    /// SYS: between NUMA nodes.
    OtherNode,
}

/// One look at a port. Counters run from boot, so only growth means anything.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NicReading {
    /// Its name, with `:2` for a second port.
    pub nic: String,
    pub state: Option<PortState>,
    pub rate_gbit: Option<f64>,
    pub sent_bytes: Option<u64>,
    pub received_bytes: Option<u64>,
    /// By the kernel's names. One that cannot be read or is saturated is absent.
    pub errors: BTreeMap<String, u64>,
    /// The error counters that are stuck at their largest value.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub saturated: Vec<String>,
}

impl NicReading {
    /// Adds an error counter that stops at `largest`.
    pub fn add_counter(&mut self, name: &str, count: u64, largest: u64) {
        if count == largest {
            self.saturated.push(name.into());
        } else {
            self.errors.insert(name.into(), count);
        }
    }
}
