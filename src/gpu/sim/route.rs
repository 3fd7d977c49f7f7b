//! The links that data takes, and what it costs on each.

use smallvec::SmallVec;

use super::fault::Kind;
use super::hardware::Hardware;
use super::spec::{End, MAX_GPUS_PER_HOST, MAX_SOCKETS, OnlyEngine, StatedLink, mebibytes};
use super::traffic::{Costs, Route};
use crate::catalog::{Access, Engine};
use crate::report::PcieLink;

/// Seconds from the end of one operation until the next one moves data.
pub const LAUNCH_SECONDS: f64 = 2e-6;

/// Writes of this size from a near GPU stay in the CPU's cache, as on Intel's servers.
const CACHED_WRITE_BYTES: u64 = 8 << 20;

/// Where some memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Gpu(usize),
    Host { node: u32, small_pages: bool },
}

impl Site {
    pub fn end(self) -> End {
        match self {
            Self::Gpu(gpu) => End::Gpu(gpu),
            Self::Host { .. } => End::Host,
        }
    }
}

/// One GPU's engine reads some memory, writes some, or both. Multicast has several sites.
pub struct Trip<'a> {
    pub initiator: usize,
    pub engine: Engine,
    pub sources: &'a [Site],
    pub destinations: &'a [Site],
    pub bytes: u64,
}

/// A kind of link, of which a machine has many. `In` is towards the GPU.
#[derive(Clone, Copy)]
enum Part {
    Memory,
    HostIn,
    HostOut,
    UplinkIn,
    UplinkOut,
    NvLinkIn,
    NvLinkOut,
    Direct,
    HostMemory,
    SocketLink,
    Stated,
    Slow,
}

impl Part {
    fn link(self, number: usize) -> usize {
        number * (Self::Slow as usize + 1) + self as usize
    }
}

/// GB/s in one direction, before packet headers.
fn line_rate(link: PcieLink) -> f64 {
    let gigabits = match link.generation {
        1 | 2 => 2.0 * f64::from(link.generation),
        3..=5 => f64::from(1 << link.generation) * 128.0 / 130.0,
        _ => 64.0 * 242.0 / 256.0,
    };
    gigabits * f64::from(link.lanes) / 8.0
}

/// Collects the links of one trip. Work is counted in GB.
struct Router<'a> {
    hardware: &'a Hardware,
    trip: &'a Trip<'a>,
    now: f64,
    costs: Costs,
    /// The share of the narrowest link that the flow can fill by itself.
    share: f64,
    opposed: Option<(usize, f64)>,
    /// Each direction of each path taken, and what the initiator does on it.
    paths: SmallVec<(End, End, Option<Access>), 2>,
}

impl Hardware {
    /// `jitter` scales what opposing traffic leaves to a copy from the host.
    pub fn route(&self, trip: &Trip, jitter: f64, now: f64) -> Route {
        let mut router = Router {
            hardware: self,
            trip,
            now,
            costs: Costs::new(),
            share: self.condition(trip.initiator, now).time_share(),
            opposed: None,
            paths: SmallVec::new(),
        };
        let own = Site::Gpu(trip.initiator);
        let mut sites = trip.sources.iter().chain(trip.destinations);
        if sites.all(|&site| site == own) {
            router.local();
        } else {
            router.reach(trip.sources, Access::Read, jitter);
            router.reach(trip.destinations, Access::Write, 1.0);
        }
        router.finish()
    }

    /// Two transfers in one kernel, which advance in step.
    pub fn split_route(&self, trips: [&Trip; 2], now: f64) -> Route {
        let [one, other] = trips.map(|trip| self.route(trip, 1.0, now));
        let both_ways = &self.boards[trips[0].initiator].host_link.both_ways;
        Route {
            top_rate: one.top_rate.min(other.top_rate) * both_ways.split.0,
            costs: one.costs.into_iter().chain(other.costs).collect(),
            opposed: None,
        }
    }

    /// Nanoseconds for one hop along a chain of `bytes`.
    pub fn latency(&self, trip: &Trip, cached: bool, now: f64) -> f64 {
        let gpu = trip.initiator;
        let (board, condition) = (&self.boards[gpu], self.condition(gpu, now));
        let memory = &board.memory;
        let site = trip.sources.first().copied().unwrap_or(Site::Gpu(gpu));
        let stated = (self.stated(site.end(), End::Gpu(gpu), trip.engine))
            .find_map(|(_, link)| link.latency_ns);
        let nanoseconds = match site {
            Site::Host { node, .. } if node == self.socket(gpu) => board.host_link.latency_ns.0,
            Site::Host { .. } => board.host_link.latency_ns.0 + self.spec.host.remote_latency_ns.0,
            Site::Gpu(owner) if owner == gpu => {
                let level = if cached && trip.bytes <= u64::from(memory.l1_kib) << 10 {
                    memory.l1_latency_ns
                } else if trip.bytes <= mebibytes(memory.l2_mib) {
                    memory.l2_latency_ns
                } else {
                    memory.latency_ns
                };
                level.0 / condition.clock_share()
            }
            Site::Gpu(peer)
                if self.share_nvswitch(gpu, peer) || self.direct_links(gpu, peer) > 0 =>
            {
                board.nvlink.latency_ns.0
            }
            Site::Gpu(peer) if self.socket(peer) == self.socket(gpu) => {
                board.pcie.peer_latency_ns.0
            }
            Site::Gpu(_) => board.pcie.peer_latency_ns.0 + self.spec.host.remote_latency_ns.0,
        };
        stated.map_or(nanoseconds, |stated| stated.0) / condition.time_share()
    }

    fn share_nvswitch(&self, one: usize, other: usize) -> bool {
        self.on_nvswitch(one) && self.on_nvswitch(other)
    }

    fn stated(
        &self,
        from: End,
        to: End,
        engine: Engine,
    ) -> impl Iterator<Item = (usize, &StatedLink)> {
        (self.spec.links.iter().enumerate()).filter(move |(_, link)| {
            link.from == from && link.to == to && OnlyEngine::admits(link.engine, engine)
        })
    }
}

impl Router<'_> {
    fn take(&mut self, part: Part, number: usize, rate: f64) {
        self.costs.push((part.link(number), 1.0 / rate));
    }

    fn memory(&mut self, gpu: usize, efficiency: f64) {
        let memory = &self.hardware.boards[gpu].memory;
        let peak = f64::from(memory.clock_mhz.0) * f64::from(memory.bus_bits.0) / 4000.0;
        let clocks = self.hardware.condition(gpu, self.now).clock_share();
        self.take(Part::Memory, gpu, peak * efficiency * clocks);
    }

    fn local(&mut self) {
        let gpu = self.trip.initiator;
        let memory = &self.hardware.boards[gpu].memory;
        let (access, efficiency, passes) = match (self.trip.sources, self.trip.destinations) {
            (_, []) => (Some(Access::Read), memory.read.0, 1),
            ([], _) => (Some(Access::Write), memory.write.0, 1),
            _ => (None, memory.copy.of(self.trip.engine), 2_u32),
        };
        if self.trip.bytes <= mebibytes(memory.l2_mib) / u64::from(passes) {
            let clocks = self.hardware.condition(gpu, self.now).clock_share();
            self.take(
                Part::Memory,
                gpu,
                memory.l2_rate.0 * clocks / f64::from(passes),
            );
        } else {
            self.memory(gpu, efficiency / f64::from(passes));
        }
        self.paths.push((End::Gpu(gpu), End::Gpu(gpu), access));
    }

    /// The way between the initiator and one side of the trip.
    fn reach(&mut self, sites: &[Site], access: Access, jitter: f64) {
        let gpu = self.trip.initiator;
        for &site in sites {
            match site {
                Site::Host { node, small_pages } => self.host(node, small_pages, access, jitter),
                Site::Gpu(owner) => {
                    self.memory(owner, self.hardware.boards[owner].memory.read.0);
                    // Multicast passes through the switch even on its way to the initiator.
                    if owner == gpu && sites.len() == 1 {
                        continue;
                    }
                    self.peer(owner, access);
                }
            }
            let (from, to) = towards(access, End::Gpu(gpu), site.end());
            if from != to {
                self.paths.push((from, to, Some(access)));
            }
        }
        let kernel_over_nvlink = self.trip.engine != Engine::Ce
            && (sites.iter()).any(|&site| matches!(site, Site::Gpu(owner) if owner != gpu))
            && self.hardware.working_nvlinks(gpu) > 0;
        if kernel_over_nvlink {
            self.share *= self.hardware.condition(gpu, self.now).clock_share();
        }
    }

    fn host(&mut self, node: u32, small_pages: bool, access: Access, jitter: f64) {
        let (hardware, gpu) = (self.hardware, self.trip.initiator);
        let host = &hardware.spec.host;
        self.host_link(gpu, access, true);
        self.oppose_host_link(access, jitter);
        let number = hardware.host(gpu) * MAX_SOCKETS as usize + node as usize;
        let is_near = node == hardware.socket(gpu);
        if !(is_near && access == Access::Write && self.trip.bytes <= CACHED_WRITE_BYTES) {
            self.take(Part::HostMemory, number, host.memory_rate.0);
        }
        if !is_near {
            let (from, _) = towards(access, hardware.socket(gpu), node);
            self.leave_socket(from);
            self.share *= host.remote_share.0;
        }
        let kernel_reads = access == Access::Read && self.trip.engine != Engine::Ce;
        let knee = hardware.boards[gpu].host_link.knee;
        if let Some(knee) =
            knee.filter(|knee| kernel_reads && (small_pages || !knee.small_pages_only))
        {
            let within = (mebibytes(knee.mib) as f64 / self.trip.bytes as f64).min(1.0);
            self.share /= within + (1.0 - within) / knee.share.0;
        }
    }

    fn leave_socket(&mut self, node: u32) {
        let number = self.hardware.host(self.trip.initiator) * MAX_SOCKETS as usize + node as usize;
        self.take(
            Part::SocketLink,
            number,
            self.hardware.spec.host.socket_link_rate.0,
        );
    }

    /// A GPU's link to the host, inwards for a read. `to_root` takes in its switch's uplink.
    fn host_link(&mut self, gpu: usize, access: Access, to_root: bool) {
        let board = &self.hardware.boards[gpu];
        let (own, uplink, efficiency) = match access {
            Access::Read => (Part::HostIn, Part::UplinkIn, board.host_link.to_device),
            Access::Write => (Part::HostOut, Part::UplinkOut, board.host_link.to_host),
        };
        let efficiency = efficiency.of(self.trip.engine);
        if board.has_c2c() {
            return self.take(own, gpu, f64::from(board.host_link.c2c_rate.0) * efficiency);
        }
        let hops = [(own, gpu), (uplink, self.hardware.switch_mates(gpu).start)];
        let hops = hops.into_iter().take(1 + usize::from(to_root));
        for ((part, number), link) in hops.zip(self.hardware.pcie_links(gpu)) {
            self.take(part, number, line_rate(link) * efficiency);
        }
    }

    fn oppose_host_link(&mut self, access: Access, jitter: f64) {
        let gpu = self.trip.initiator;
        let left = &self.hardware.boards[gpu].host_link.both_ways;
        self.opposed = Some(match access {
            Access::Read => (
                Part::HostOut.link(gpu),
                (left.to_device.0 * jitter).min(1.0),
            ),
            Access::Write => (Part::HostIn.link(gpu), left.to_host.0),
        });
    }

    fn peer(&mut self, peer: usize, access: Access) {
        let (hardware, gpu) = (self.hardware, self.trip.initiator);
        let (from, to) = towards(access, gpu, peer);
        let nvlink = &hardware.boards[gpu].nvlink;
        let (efficiency, reverse) = match access {
            Access::Read => (nvlink.read, Part::NvLinkOut),
            Access::Write => (nvlink.write, Part::NvLinkIn),
        };
        let efficiency = efficiency.of(self.trip.engine);
        let rate =
            |gpu: usize, links| f64::from(links) * hardware.boards[gpu].nvlink.rate.0 * efficiency;
        if hardware.share_nvswitch(gpu, peer) {
            self.take(
                Part::NvLinkOut,
                from,
                rate(from, hardware.working_nvlinks(from)),
            );
            self.take(Part::NvLinkIn, to, rate(to, hardware.working_nvlinks(to)));
            self.opposed = Some((reverse.link(gpu), nvlink.both_ways.0));
        } else if let links @ 1.. = hardware.direct_links(gpu, peer) {
            let number = |from, to| from * MAX_GPUS_PER_HOST + hardware.ordinal(to);
            self.take(
                Part::Direct,
                number(from, to),
                rate(from, links).min(rate(to, links)),
            );
            self.opposed = Some((Part::Direct.link(number(to, from)), nvlink.both_ways.0));
        } else {
            let pcie = &hardware.boards[gpu].pcie;
            let to_root =
                !hardware.switch_mates(gpu).contains(&peer) || pcie.acs_redirect == Some(true);
            self.host_link(from, Access::Write, to_root);
            self.host_link(to, Access::Read, to_root);
            self.oppose_host_link(access, 1.0);
            if hardware.socket(from) != hardware.socket(to) {
                self.leave_socket(hardware.socket(from));
                self.share *= pcie.across_sockets_share.0;
            }
        }
    }

    fn solo_rate(&self) -> f64 {
        1.0 / self.costs.iter().fold(0.0, |worst, cost| cost.1.max(worst))
    }

    /// Adds the limits that the file states, and then its `slow` faults.
    fn finish(mut self) -> Route {
        let (hardware, engine) = (self.hardware, self.trip.engine);
        let paths = std::mem::take(&mut self.paths);
        for &(from, to, access) in &paths {
            for (number, link) in hardware.stated(from, to, engine) {
                let by_side = access.and_then(|access| match access {
                    Access::Read => link.read,
                    Access::Write => link.write,
                });
                if let Some(rate) = by_side.or(link.rate) {
                    self.take(Part::Stated, number, rate.0);
                }
            }
        }
        let healthy = self.solo_rate();
        for (number, fault) in hardware.faults_at(paths.iter().flat_map(|it| [it.0, it.1])) {
            if let Kind::Slow { share, .. } = fault.kind
                && self.now >= fault.kind.onset()
                && let Some(path) = paths
                    .iter()
                    .find(|path| fault.covers(path.0, path.1, engine))
            {
                let outwards = usize::from(path.0 == End::Gpu(fault.gpu));
                self.take(Part::Slow, 2 * number + outwards, healthy * share.0);
            }
        }
        // Multicast data crosses a link once, however many GPUs it is for.
        self.costs.sort_by_key(|cost| cost.0);
        self.costs.dedup_by_key(|cost| cost.0);
        let launch = LAUNCH_SECONDS / gigabytes(self.trip.bytes);
        Route {
            top_rate: 1.0 / (1.0 / (self.solo_rate() * self.share) + launch),
            costs: self.costs,
            opposed: self.opposed,
        }
    }
}

/// Where the data comes from and where it goes.
fn towards<T>(access: Access, initiator: T, other: T) -> (T, T) {
    match access {
        Access::Read => (other, initiator),
        Access::Write => (initiator, other),
    }
}

pub fn gigabytes(bytes: u64) -> f64 {
    bytes as f64 / 1e9
}
