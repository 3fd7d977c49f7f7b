//! The observations of the catalog's tests.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::observation::{Observation, Source, Thresholds};
use crate::catalog::{self, Access, Crowd, Engine, Pattern, Test, Ways};
use crate::data::{Contention, LIMITS, Medium, range};
use crate::report::{Cell, Experiment, Place, Position, TestResult};
use crate::topology::{Area, Link, LinkKind, Path, Topology, Traffic, pcie};

pub struct Observer<'a, 'b> {
    topology: &'b Topology<'a>,
    pairs: HashMap<(usize, usize), Option<Link>>,
    /// The GPUs of the current test, for cells that do not record their endpoints.
    members: Arc<[usize]>,
}

impl<'a, 'b> Observer<'a, 'b> {
    pub fn new(topology: &'b Topology<'a>) -> Self {
        Self {
            topology,
            pairs: HashMap::new(),
            members: Arc::new([]),
        }
    }

    pub(super) fn test(
        &mut self,
        index: usize,
        result: &'a TestResult,
        observations: &mut Vec<Observation<'a>>,
    ) {
        let Some(test) = self.begin(result) else {
            return;
        };
        let observe = |(at, cell)| {
            let source = Source::Test {
                test: index,
                cell: at,
            };
            self.observe(source, test, cell)
        };
        observations.extend(result.cells.iter().enumerate().map(observe));
    }

    /// Makes this the current test.
    pub fn begin(&mut self, result: &TestResult) -> Option<&'static Test> {
        let test = catalog::by_name(&result.name)?;
        let failed = (result.failures.iter()).flat_map(|it| it.cells.iter().copied());
        let positions = result.cells.iter().map(Cell::position).chain(failed);
        // Collecting would sort a copy of all positions, of which few differ.
        let mut members = BTreeSet::new();
        members.extend(positions.map(|position| match test.pattern {
            Pattern::Bisect => position.row,
            _ => position.column,
        }));
        self.members = match members.len() {
            0 | 1 => self.topology.taking_part().map(|(gpu, _)| gpu).collect(),
            _ => members.into_iter().collect(),
        };
        Some(test)
    }

    pub(super) fn experiment(
        &mut self,
        index: usize,
        it: &'a Experiment,
    ) -> Option<Observation<'a>> {
        let (name, cell) = it.other_cell()?;
        let mut seen = self.observe(Source::Experiment(index), catalog::by_name(name)?, cell);
        // The others only show how the problem depends on the engine or the size.
        let other_size = name == it.test && cell.size != Some(it.size);
        seen.counts =
            seen.is_plain() && seen.is_by_main_engine() && seen.fills_link() && !other_size;
        Some(seen)
    }

    fn observe(&mut self, source: Source, test: &'static Test, cell: &'a Cell) -> Observation<'a> {
        let (traffic, link) = self.traffic(test, cell);
        let contention = match (test.pattern, traffic.path) {
            (_, Path::Group(_)) => Contention::Multicast,
            (_, Path::Fan(_)) => Contention::Crowd,
            (Pattern::Host(_, _, Crowd::All | Crowd::Batch), Path::Host(gpu))
                if !self.is_only_gpu(gpu) =>
            {
                Contention::Crowd
            }
            (
                Pattern::Host(_, Ways::Both, _) | Pattern::Peer(_, Ways::Both) | Pattern::Bisect,
                _,
            ) => Contention::Bidirectional,
            _ => Contention::OneWay,
        };
        let mut seen = Observation {
            test: Some(test),
            contention,
            link,
            range: range(
                traffic.medium,
                contention,
                test.engine,
                link.map(|it| it.rate),
            ),
            ..Observation::new(source, test.name, cell, traffic)
        };
        if !seen.is_latency() {
            seen.ceiling = self.ceiling(&seen).filter(|&ceiling| ceiling > 0.0);
            seen.launch_share = launch_share(&seen);
            seen.expected = self.thresholds(&seen);
        }
        seen
    }

    /// Whether no other GPU of its host took part. A log without its list of devices may be a part
    /// of a larger one.
    fn is_only_gpu(&self, gpu: usize) -> bool {
        let mut gpus = self.topology.on_host_of(gpu);
        let is_listed = gpus.next().is_some_and(|(_, it)| !it.gpu.name.is_empty());
        is_listed && gpus.next().is_none()
    }

    /// What a cell of the current test moved, and the link that should have carried it.
    pub fn traffic(&mut self, test: &Test, cell: &Cell) -> (Traffic, Option<Link>) {
        let (path, members) = self.path(test, cell);
        let link = match path {
            Path::Memory(gpu) => self.topology.memory(gpu),
            Path::Host(gpu) => self.topology.host(gpu),
            Path::Pair(gpu, peer) => self.pair(gpu, peer),
            Path::Nics(_) => None,
            Path::Fan(gpu) | Path::Group(gpu) => {
                let peers = members
                    .iter()
                    .flat_map(|it| it.iter())
                    .filter(|&&it| it != gpu);
                let pairs: Option<Vec<Link>> = peers.map(|&peer| self.pair(gpu, peer)).collect();
                pairs.and_then(|pairs| self.topology.fan(gpu, &pairs))
            }
        };
        let beyond_pcie = path.area() == Area::Peer && self.topology.beyond_pcie(path.gpu());
        let link = link.filter(|link| !beyond_pcie || link.nvlink_count().is_some());
        let medium = match (path.area(), link.map(|link| link.kind)) {
            (_, Some(LinkKind::Memory { hbm: true })) => Medium::Hbm,
            (_, Some(LinkKind::C2c)) => Medium::C2c,
            (_, Some(LinkKind::NvLink { .. })) => Medium::Nvlink,
            (Area::Memory, _) => Medium::Gddr,
            (Area::Host, _) => Medium::Pcie,
            _ if beyond_pcie => Medium::Nvlink,
            _ => Medium::PciePeer,
        };
        let traffic = Traffic {
            path,
            medium,
            members,
            both_ways: matches!(test.pattern, Pattern::Peer(_, Ways::Both)),
        };
        (traffic, link)
    }

    /// From the cell's endpoints. Logs and older results lack them, so their positions must tell.
    fn path(&self, test: &Test, cell: &Cell) -> (Path, Option<Arc<[usize]>>) {
        use Pattern::*;
        let Position { row, column } = cell.position();
        let recorded = (cell.endpoints.iter()).filter_map(|it| match (it.source, it.destination) {
            (Place::Gpu(from), Place::Gpu(to)) => Some([from, to]),
            _ => None,
        });
        let pair = |[from, to]: [usize; 2]| {
            let [from, to] = recorded.clone().next().unwrap_or([from, to]);
            (Path::Pair(from, to), None)
        };
        match test.pattern {
            LocalCopy | Local(_) | LocalLatency => (Path::Memory(column), None),
            Host(..) | HostLatency => (Path::Host(column), None),
            Peer(Access::Write, _) | CountedLatency => pair([row, column]),
            Peer(Access::Read, _) | PeerLatency => pair([column, row]),
            Bisect => {
                let place = self.members.binary_search(&row).ok();
                let target = place.map(|at| catalog::opposite(at, self.members.len()));
                pair([
                    row,
                    target
                        .and_then(|at| self.members.get(at).copied())
                        .unwrap_or(row),
                ])
            }
            AllToOne(_) | OneToAll(_) => {
                let host = |gpu: usize| self.topology.gpus.get(gpu).map(|it| it.gpu.host);
                let near = |&gpu: &usize| test.is_multinode() || host(gpu) == host(column);
                let mut peers = Vec::from_iter(recorded.flatten());
                if peers.is_empty() {
                    peers.extend(self.members.iter().copied().filter(near));
                }
                peers.retain(|&gpu| gpu != column);
                (Path::Fan(column), Some(peers.into()))
            }
            Broadcast | BroadcastFromAll | MulticastPut | MulticastReduce => {
                let first = self.members.first().copied().unwrap_or(column);
                (Path::Group(first), Some(self.members.clone()))
            }
        }
    }

    fn pair(&mut self, gpu: usize, peer: usize) -> Option<Link> {
        let entry = self.pairs.entry((gpu, peer));
        *entry.or_insert_with(|| self.topology.peer(gpu, peer))
    }

    fn ceiling(&self, seen: &Observation) -> Option<f64> {
        let (link, gpu) = (seen.link?, seen.path().gpu());
        let own = self.topology.gpus.get(gpu)?;
        let mut rate = link.rate;
        if seen.area() == Area::Host && seen.contention == Contention::Crowd {
            for hop in own.hops.iter().skip(1) {
                let sharers = self
                    .topology
                    .on_host_of(gpu)
                    .filter(|it| hop.is_among(&it.1.hops));
                rate = rate.min(hop.link().rate / sharers.count().max(1) as f64);
            }
        }
        if matches!(link.kind, LinkKind::Pcie { .. }) && seen.engine() != Engine::Ce {
            rate *= pcie::kernel_share(own.gpu);
        }
        Some(rate * seen.scale())
    }

    /// A declared rate replaces the range of the plain copy that it names. If it is lower than that
    /// range, the other ranges of the path are lowered alike.
    fn thresholds(&self, seen: &Observation) -> Option<Thresholds> {
        let expected = &self.topology.report.settings.expected;
        let (declared, names_it) = match seen.area() {
            Area::Memory => (expected.memory_rate, true),
            Area::Host => (expected.host_rate, seen.engine() == Engine::Ce),
            Area::Peer => (expected.peer_rate, seen.engine() == Engine::Ce),
        };
        if let Some(least) = declared.filter(|_| names_it && seen.is_plain()) {
            let least = least * seen.scale();
            return Some(Thresholds {
                usual: least,
                doubt: least,
                fault: least,
                declared: true,
            });
        }
        let (link, own) = (seen.link?, seen.range?);
        let plain = range(
            seen.medium(),
            Contention::OneWay,
            Engine::Ce,
            Some(link.rate),
        )?;
        let lowered = declared.map_or(1.0, |it| (it / (plain.usual * link.rate)).min(1.0));
        let full = seen.ceiling? * (1.0 - seen.launch_share) * lowered;
        let fault = own.fault.unwrap_or(0.0);
        Some(Thresholds {
            usual: full * own.usual,
            doubt: full * own.doubt.unwrap_or(fault),
            fault: full * fault * link.certain_share,
            declared: false,
        })
    }
}

fn launch_share(seen: &Observation) -> f64 {
    let rate = (seen.link).map_or(seen.value, |link| link.rate * seen.scale().min(1.0));
    let launch = LIMITS.copy.launch_seconds;
    (seen.cell.size).map_or(0.0, |size| launch / (launch + size as f64 / (rate * 1e9)))
}
