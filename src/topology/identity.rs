//! How an operator finds a part.

use super::machine::Topology;
use super::nics::Port;
use super::route::Part;
use crate::report::words::{numbered, or_blank};
use crate::report::{Component, ComponentKind, Host};

impl Topology<'_> {
    /// The GPUs that a part belongs to or serves. Empty for what all of a host or job share.
    pub fn gpus_of(&self, part: Part) -> Vec<usize> {
        use Part::*;
        match part {
            Gpu(gpu) | Memory(gpu) | Pcie(gpu) | C2c(gpu) | NvLinks(gpu) | Nics(gpu) => vec![gpu],
            Pair(one, other) => vec![one, other],
            HiddenUplink(first) => {
                let from_first = self.on_host_of(first).skip_while(|&(gpu, _)| gpu < first);
                from_first.take(2).map(|(gpu, _)| gpu).collect()
            }
            Uplink(first, depth) => {
                let uplink = self.gpus.get(first).and_then(|node| node.hops.get(depth));
                let below = (self.on_host_of(first))
                    .filter(|(_, node)| uplink.is_some_and(|hop| hop.is_among(&node.hops)));
                below.map(|(gpu, _)| gpu).collect()
            }
            Network(host) => self.hosts.get(&host).cloned().unwrap_or_default(),
            Port(index) => self.ports.get(index).map_or_default(|it| it.gpus.clone()),
            NvSwitch(_) | HostMemory(..) | Platform(..) | Cluster(_) | Nccl | Rail(_)
            | LeafUplink(_) | NetworkPath(..) | Spine => Vec::new(),
        }
    }

    fn host_of_nic(&self, part: Part) -> Option<&Host> {
        let inventory = &self.report.inventory;
        match part {
            Part::Port(index) => inventory.hosts.get(self.ports.get(index)?.host),
            _ => inventory.host_of(*self.gpus_of(part).first()?),
        }
    }

    /// Those that NCCL used, or else those that the wiring suggests.
    fn nic_names(&self, part: Part) -> Vec<String> {
        let ids = |ports: Vec<(usize, &Port)>| Vec::from_iter(ports.iter().map(|it| it.1.nic.id()));
        match part {
            Part::Port(index) => Vec::from_iter(self.ports.get(index).map(|it| it.nic.id())),
            Part::Nics(gpu) => match self.report.network.as_ref().and_then(|it| it.endpoint(gpu)) {
                Some(endpoint) => Some(ids(self.ports_used(endpoint)))
                    .filter(|it| !it.is_empty())
                    .unwrap_or_else(|| endpoint.connection.nics.clone()),
                None => ids(self.ports_of(gpu).collect()),
            },
            _ => Vec::new(),
        }
    }

    /// `node155, mlx5_2 (GPU 2)`, with the GPU's number on its host. Many are cut short.
    pub fn nics_in_words(&self, parts: &[Part]) -> String {
        const MOST_NAMED: usize = 3;
        let name = |&part: &Part| {
            let inventory = &self.report.inventory;
            let gpus = self.gpus_of(part);
            let host = self.host_of_nic(part).map(|it| it.name.clone());
            let ordinals = Vec::from_iter(
                gpus.iter()
                    .filter_map(|&gpu| Some(inventory.gpus.get(gpu)?.ordinal)),
            );
            let mut words = [host.unwrap_or_default(), self.nic_names(part).join("+")].to_vec();
            words.retain(|it| !it.is_empty());
            match ordinals[..] {
                [] => words.join(", "),
                _ => format!("{} ({})", words.join(", "), numbered("GPU", &ordinals)),
            }
        };
        match parts.len() {
            ..=MOST_NAMED => Vec::from_iter(parts.iter().map(name)).join(" and "),
            all => format!("{} and {} more NICs", name(&parts[0]), all - 1),
        }
    }

    /// What it takes to find a part. One that serves several GPUs has an entry for each.
    pub fn components(&self, part: Part) -> Vec<Component> {
        use ComponentKind as Kind;
        let inventory = &self.report.inventory;
        let gpus = self.gpus_of(part);
        let who = numbered("GPU", &gpus);
        let of_gpus = |kind, name: String| {
            let of_gpu = |&gpu: &usize| Component::of_gpu(kind, name.clone(), inventory, gpu);
            gpus.iter().map(of_gpu).collect()
        };
        let of_host = |kind, name: String, host: Option<usize>| {
            vec![Component::new(
                kind,
                name,
                host.and_then(|it| inventory.hosts.get(it)),
            )]
        };
        match part {
            Part::Gpu(_) => of_gpus(Kind::Gpu, who),
            Part::Memory(_) => of_gpus(Kind::Memory, format!("the memory of {who}")),
            Part::Pcie(_) => of_gpus(Kind::PcieLink, format!("the PCIe link of {who}")),
            Part::C2c(_) => of_gpus(Kind::C2c, format!("the C2C link of {who}")),
            Part::NvLinks(_) => of_gpus(Kind::Nvlinks, format!("the NVLinks of {who}")),
            Part::Pair(..) => of_gpus(Kind::PeerLink, format!("the link between {who}")),
            Part::Uplink(first, depth) => {
                let ends = self.gpus.get(first).and_then(|it| it.hops.get(depth)?.ends);
                let switch = ends.map_or("", |it| &it.device);
                of_gpus(
                    Kind::PcieUplink,
                    format!("the uplink of PCIe switch {switch}, above {who}"),
                )
            }
            Part::HiddenUplink(_) => {
                let name =
                    format!("a PCIe switch uplink above {who} (assumed, since it cannot be seen)");
                of_gpus(Kind::PcieUplink, name)
            }
            Part::NvSwitch(host) => of_host(Kind::Nvswitch, "an NVSwitch".into(), Some(host)),
            Part::HostMemory(host, node) => {
                let node = node.map(|node| format!(" on NUMA node {node}"));
                let name = format!("the host's memory{}", node.unwrap_or_default());
                of_host(Kind::HostMemory, name, Some(host))
            }
            Part::Network(host) => of_host(
                Kind::Network,
                "the host's NICs and their cables".into(),
                Some(host),
            ),
            Part::Platform(host, _) => {
                let name = "the host's board, firmware or settings";
                of_host(Kind::Host, name.into(), Some(host))
            }
            Part::Cluster(_) => {
                let name = "the fabric, or firmware or settings that all hosts have";
                of_host(Kind::Cluster, name.into(), None)
            }
            Part::Port(_) | Part::Nics(_) => {
                let host = self.host_of_nic(part);
                let of_nic = |id: Option<String>| Component {
                    gpu: gpus.first().copied(),
                    pci_address: id
                        .as_ref()
                        .and_then(|id| host?.nic(id)?.pci_address.clone()),
                    guid: id.as_ref().and_then(|id| host?.nic(id)?.guid.clone()),
                    nic: id.clone(),
                    ..Component::new(
                        Kind::Nic,
                        id.map_or(format!("the NIC of {who}"), |id| format!("NIC {id}")),
                        host,
                    )
                };
                or_blank(&self.nic_names(part))
                    .map(|id| of_nic(id.cloned()))
                    .collect()
            }
            Part::Rail(rail) => of_host(Kind::Switch, format!("the switches of rail {rail}"), None),
            Part::LeafUplink(_) => {
                let name = "the uplinks of a leaf switch (assumed, since switches cannot be seen)";
                of_host(Kind::Switch, name.into(), None)
            }
            Part::NetworkPath(one, other) => {
                let [one, other] = [one, other].map(|gpu| self.nics_in_words(&[Part::Nics(gpu)]));
                of_host(
                    Kind::Switch,
                    format!("the route between {one} and {other}"),
                    None,
                )
            }
            Part::Spine => of_host(
                Kind::Switch,
                "the switches, or network settings that all hosts have".into(),
                None,
            ),
            Part::Nccl => of_host(Kind::Nccl, "NCCL and its settings".into(), None),
        }
    }
}
