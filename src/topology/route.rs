//! The components that traffic crosses.

use std::sync::Arc;

use super::machine::{Node, Topology};
use super::pcie::Hop;
use crate::data::Medium;

/// A part that can be at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    /// A GPU as a whole.
    Gpu(usize),
    Memory(usize),
    /// A GPU's own PCIe link.
    Pcie(usize),
    /// The link above a PCIe switch, by the switch's first GPU and its depth in that GPU's path.
    Uplink(usize, usize),
    /// Assumed where the bridges are hidden: the link above this GPU and the next.
    HiddenUplink(usize),
    C2c(usize),
    NvLinks(usize),
    /// What only these two GPUs use: a direct link, or their route through a switch.
    Pair(usize, usize),
    /// The NVSwitches of this host.
    NvSwitch(usize),
    /// By host and NUMA node.
    HostMemory(usize, Option<u32>),
    /// A host's NICs and their cables.
    Network(usize),
    /// By its place among the topology's ports.
    Port(usize),
    /// The NICs through which this GPU sends.
    Nics(usize),
    /// What the NICs that have this place in their hosts share.
    Rail(usize),
    /// Assumed: the way from this GPU's leaf switch to the others.
    LeafUplink(usize),
    /// What only the NICs of these two GPUs use to reach each other.
    NetworkPath(usize, usize),
    /// What lies between all leaves.
    Spine,
    /// What all such paths of a host share, such as its firmware, its settings and its switches.
    Platform(usize, Area),
    /// The same for all hosts of a job.
    Cluster(Area),
    Nccl,
}

impl Part {
    pub fn pair(one: usize, other: usize) -> Self {
        Self::Pair(one.min(other), one.max(other))
    }

    /// 0 for a part of its own, and more for what many paths share.
    pub fn breadth(self) -> u8 {
        match self {
            Self::Platform(..) | Self::Network(_) | Self::Rail(_) => 1,
            Self::Cluster(_) | Self::Spine => 2,
            _ => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Area {
    Memory,
    Host,
    Peer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Path {
    Memory(usize),
    Host(usize),
    /// From one GPU to another, as the data goes.
    Pair(usize, usize),
    /// Between this GPU and all the members.
    Fan(usize),
    /// Among all the members, of which this is the first.
    Group(usize),
    /// Through this GPU's NICs, with its best partner.
    Nics(usize),
}

impl Path {
    /// The two ends, which are the same GPU on all but a pair.
    pub fn ends(self) -> [usize; 2] {
        match self {
            Self::Memory(gpu)
            | Self::Host(gpu)
            | Self::Fan(gpu)
            | Self::Group(gpu)
            | Self::Nics(gpu) => [gpu, gpu],
            Self::Pair(gpu, peer) => [gpu, peer],
        }
    }

    pub fn gpu(self) -> usize {
        self.ends()[0]
    }

    pub fn area(self) -> Area {
        match self {
            Self::Memory(_) => Area::Memory,
            Self::Host(_) => Area::Host,
            _ => Area::Peer,
        }
    }

    /// The same for both directions of a pair.
    pub fn undirected(self) -> Self {
        match self {
            Self::Pair(one, other) => Self::Pair(one.min(other), one.max(other)),
            path => path,
        }
    }
}

/// What moved where to give one result.
#[derive(Clone, Debug, PartialEq)]
pub struct Traffic {
    pub path: Path,
    pub medium: Medium,
    /// The peers of a fan, or all of a group.
    pub members: Option<Arc<[usize]>>,
    /// The result sums both directions of a pair.
    pub both_ways: bool,
}

impl Traffic {
    pub fn members(&self) -> &[usize] {
        self.members.as_deref().unwrap_or_default()
    }

    /// The GPUs that the result is about.
    pub fn gpus(&self) -> Vec<usize> {
        match self.path {
            Path::Group(_) => self.members().to_vec(),
            Path::Pair(one, other) => vec![one, other],
            path => vec![path.gpu()],
        }
    }

    /// Whether this GPU has any part in the traffic.
    pub fn involves(&self, gpu: usize) -> bool {
        self.gpus_at_ends().contains(&gpu) || self.members().contains(&gpu)
    }

    fn gpus_at_ends(&self) -> Vec<usize> {
        match self.path {
            Path::Group(_) => Vec::new(),
            path => path.ends().to_vec(),
        }
    }
}

/// A link can be slow in one direction alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Way {
    Out,
    In,
}

#[derive(Clone, Debug, Default)]
pub struct Route {
    /// The parts that carry all of the traffic. A low result accuses them, and a good one clears them.
    pub loaded: Vec<(Part, Way)>,
    /// The parts that carry a little of it. They explain a low result only if they are known to be bad.
    pub touched: Vec<Part>,
}

impl Route {
    /// A route whose parts have no directions.
    pub fn through(parts: impl IntoIterator<Item = Part>) -> Self {
        let mut route = Self::default();
        route.load(parts, Way::Out);
        route
    }

    pub fn crosses(&self, part: Part) -> bool {
        self.loaded.iter().any(|it| it.0 == part) || self.touched.contains(&part)
    }

    fn load(&mut self, parts: impl IntoIterator<Item = Part>, way: Way) {
        self.loaded
            .extend(parts.into_iter().map(|part| (part, way)));
    }
}

impl Topology<'_> {
    pub fn route(&self, traffic: &Traffic) -> Route {
        let mut route = Route::default();
        let medium = traffic.medium;
        match traffic.path {
            Path::Memory(gpu) => route.load([Part::Memory(gpu)], Way::Out),
            Path::Nics(gpu) => {
                let host = self.gpus.get(gpu).map(|it| Part::Network(it.gpu.host));
                route.load(
                    [Part::Nics(gpu), Part::Spine].into_iter().chain(host),
                    Way::Out,
                );
                route.touched.extend(self.to_host(gpu));
                return route;
            }
            Path::Host(gpu) => route.load(self.to_host(gpu), Way::Out),
            Path::Pair(one, other) => {
                let directions = [(one, other), (other, one)];
                for (from, to) in directions
                    .into_iter()
                    .take(1 + usize::from(traffic.both_ways))
                {
                    route.load(self.to_peers(from, Some(to), medium), Way::Out);
                    route.load(self.to_peers(to, Some(from), medium), Way::In);
                    let way = if from < to { Way::Out } else { Way::In };
                    route.load([Part::pair(from, to)], way);
                }
            }
            Path::Fan(gpu) => {
                route.load(self.to_peers(gpu, None, medium), Way::Out);
                for &peer in traffic.members() {
                    route.touched.push(Part::pair(gpu, peer));
                    route.touched.extend(self.to_peers(peer, None, medium));
                }
            }
            Path::Group(_) => {
                for &gpu in traffic.members() {
                    route.load(self.to_peers(gpu, None, medium), Way::Out);
                }
            }
        }
        let (area, ends) = (traffic.path.area(), traffic.gpus_at_ends());
        let mut hosts = Vec::new();
        for &gpu in ends.iter().chain(traffic.members()) {
            route.touched.extend([Part::Gpu(gpu), Part::Memory(gpu)]);
            // Without its NVLinks, a GPU's peer traffic goes over PCIe.
            (route.touched).extend((area == Area::Peer).then_some(Part::NvLinks(gpu)));
            hosts.extend(self.gpus.get(gpu).map(|node| node.gpu.host));
        }
        hosts.dedup();
        match hosts[..] {
            [host] => route.load([Part::Platform(host, area)], Way::Out),
            _ => (route.touched).extend(hosts.iter().map(|&host| Part::Platform(host, area))),
        }
        route.load(
            (self.hosts.len() > 1).then_some(Part::Cluster(area)),
            Way::Out,
        );
        route
    }

    pub fn host_memory(&self, gpu: usize) -> Option<Part> {
        let gpu = self.gpus.get(gpu)?.gpu;
        Some(Part::HostMemory(gpu.host, gpu.numa_node))
    }

    /// The part that the hop at this depth of a GPU's PCIe path is.
    pub fn hop(&self, gpu: usize, depth: usize, hop: &Hop) -> Part {
        let switch = self.gpus.get(gpu).zip(hop.ends).filter(|_| depth > 0);
        let uplink =
            switch.and_then(|(node, ends)| self.uplinks.get(&(node.gpu.host, &ends.device[..])));
        uplink.map_or(Part::Pcie(gpu), |&(first, depth)| {
            Part::Uplink(first, depth)
        })
    }

    fn to_host(&self, gpu: usize) -> Vec<Part> {
        match self.gpus.get(gpu) {
            Some(node) if node.c2c.is_some() => vec![Part::C2c(gpu)],
            Some(node) if node.has_hidden_path() => {
                let mut parts = vec![Part::Pcie(gpu)];
                parts.extend(self.hidden_uplink(gpu, node));
                parts
            }
            _ => self.pcie_hops(gpu, None),
        }
    }

    /// Servers put two GPUs behind each switch, or one.
    fn hidden_uplink(&self, gpu: usize, node: &Node) -> Option<Part> {
        let (pairs, _) = self.hosts.get(&node.gpu.host)?.as_chunks();
        let [first, _] = pairs.iter().find(|pair| pair.contains(&gpu))?;
        Some(Part::HiddenUplink(*first))
    }

    fn to_peers(&self, gpu: usize, peer: Option<usize>, medium: Medium) -> Vec<Part> {
        match medium {
            Medium::Nvlink => vec![Part::NvLinks(gpu)],
            _ => self.pcie_hops(gpu, peer),
        }
    }

    /// From a GPU up to the root, or to where its path meets that of `peer`.
    fn pcie_hops(&self, gpu: usize, peer: Option<usize>) -> Vec<Part> {
        let (node, peer) = (self.gpus.get(gpu), peer.and_then(|it| self.gpus.get(it)));
        let hops = node.iter().flat_map(|node| &node.hops).enumerate().skip(1);
        let hops = hops.take_while(|(_, hop)| peer.is_none_or(|peer| !hop.is_among(&peer.hops)));
        let uplinks = hops.map(|(depth, hop)| self.hop(gpu, depth, hop));
        [Part::Pcie(gpu)].into_iter().chain(uplinks).collect()
    }
}
