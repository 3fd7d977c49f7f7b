//! Times pairs of GPUs through their NICs. Each pair has a communicator of its own, so that one
//! that fails costs no other its result.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::collective::Setup;
use crate::catalog::collective::Collective;
use crate::gpu::collective::{
    CollectiveAnswer, CollectiveCall, IsolatedCall, Member, Operation, Options, Pace, Registration,
};
use crate::gpu::{Answer, Call, ErrorKind};
use crate::plan::network::Round;
use crate::ranks::{Workers, pick};
use crate::report::words::group;
use crate::report::{Inventory, MIB, Network, NetworkPair, PairFailure, PairFailureKind};

/// Large enough for NCCL's protocol for large sizes, and quick even at 100 Mb/s.
const PROBE_BYTES: u64 = 8 * MIB;
/// Latency takes about 1% of its time at 400 Gb/s.
const LARGEST_BYTES: u64 = 256 * MIB;
/// On a slow network, an operation is cut to about this long.
const OPERATION_SECONDS: f64 = 0.6;
/// A loop is at least this long, so that all pairs overlap.
const LOOP_SECONDS: f64 = 0.1;
const LOOPS: usize = 2;
/// For a process to start, and to load NCCL from a slow file system.
const START_TIMEOUT: Duration = Duration::from_secs(120);
/// For joining, which goes over TCP. Later rounds get a multiple of what the first one took.
const JOIN_TIMEOUT: Duration = Duration::from_secs(45);
/// NCCL itself would try a dead link for 30 s or more.
const TRAFFIC_TIMEOUT: Duration = Duration::from_secs(15);

pub struct PairRunner<'a> {
    workers: &'a mut Workers,
    setup: &'a Setup,
    pub network: Network,
    join_timeout: Duration,
    /// The GPUs whose process is running, each with the other GPU of its communicator.
    running: BTreeMap<usize, Option<usize>>,
}

type Answers = BTreeMap<usize, Vec<CollectiveAnswer>>;

impl<'a> PairRunner<'a> {
    pub fn new(workers: &'a mut Workers, setup: &'a Setup, network: Network) -> Self {
        Self {
            workers,
            setup,
            network,
            join_timeout: JOIN_TIMEOUT,
            running: BTreeMap::new(),
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.workers.is_stopping()
    }

    /// Adds the round's pairs to the network, unless the run is interrupted.
    pub fn run(&mut self, round: &Round, inventory: &Inventory) {
        let number = self.network.pairs.last().map_or(0, |it| it.round) + 1;
        let (mut pairs, mut waves) = (Vec::new(), Vec::new());
        for (index, wave) in round.waves.iter().enumerate() {
            waves.extend(wave.pairs.iter().map(|_| index));
            pairs.extend(wave.pairs.iter().map(|&gpus| NetworkPair {
                round: number,
                gpus,
                follow_up: round.follow_up,
                alone: wave.alone,
                ..NetworkPair::default()
            }));
        }
        self.connect(&mut Vec::from_iter(&mut pairs));
        for wave in group(waves.into_iter().zip(&mut pairs)).into_values() {
            for mut pairs in self.without_shared_nics(wave, inventory) {
                // The queues of the switches drain.
                self.workers.clock().sleep(Duration::from_millis(1));
                self.time(&mut pairs);
            }
        }
        if !self.is_stopping() {
            let failed = pairs.iter().filter(|it| it.failure.is_some());
            self.stop(failed.flat_map(|it| it.gpus).collect());
            self.network.pairs.extend(pairs);
        }
    }

    pub fn finish(mut self) -> Network {
        self.stop(self.running.keys().copied().collect());
        self.network
    }

    fn stop(&mut self, gpus: Vec<usize>) {
        for gpu in &gpus {
            self.running.remove(gpu);
        }
        let stop = |gpu| (gpu, vec![Call::Isolated(IsolatedCall::Stop)]);
        self.workers.try_call(gpus.into_iter().map(stop).collect());
    }

    /// Gives each pair a communicator and connects it, unless it still has one.
    fn connect(&mut self, pairs: &mut Vec<&mut NetworkPair>) {
        use PairFailureKind::{NoTraffic, Setup};
        pairs.retain(|it| {
            let [one, other] = it.gpus;
            [(one, other), (other, one)]
                .iter()
                .any(|(gpu, peer)| self.running.get(gpu) != Some(&Some(*peer)))
        });
        self.leave(pairs.iter().flat_map(|it| it.gpus).collect());
        self.load(pairs, self.setup.timeout.unwrap_or(START_TIMEOUT));
        let (timeout, began) = (
            self.setup.timeout.unwrap_or(self.join_timeout),
            self.workers.elapsed(),
        );
        let ids = self.ask(pairs, (Setup, timeout), |_, rank| {
            Vec::from_iter((rank == 0).then_some(CollectiveCall::NewId { timeout }))
        });
        self.ask(pairs, (Setup, timeout), |pair, rank| {
            let Some([CollectiveAnswer::Id(id)]) = ids.get(&pair.gpus[0]).map(Vec::as_slice) else {
                return Vec::new();
            };
            let join = CollectiveCall::Join {
                id: id.clone(),
                member: Member { rank, ranks: 2 },
                options: Options::default(),
                timeout,
            };
            vec![join]
        });
        if self.network.pairs.is_empty() && pairs.iter().any(|it| it.failure.is_none()) {
            // A dead host uses up the whole limit, and would do so again in each round.
            let took = Duration::from_secs_f64((self.workers.elapsed() - began).max(0.0));
            let allowance = if took < timeout {
                3 * took
            } else {
                Duration::ZERO
            };
            self.join_timeout = TRAFFIC_TIMEOUT.max(allowance);
        }
        let allocate = CollectiveCall::Allocate {
            bytes: LARGEST_BYTES,
            registration: Registration::None,
            timeout,
        };
        self.ask(pairs, (Setup, timeout), |_, _| vec![allocate.clone()]);
        self.read_connections(pairs);
        for pair in pairs.iter_mut().filter(|it| it.failure.is_none()) {
            let [one, other] = pair.gpus;
            self.running
                .extend([(one, Some(other)), (other, Some(one))]);
            // They would wait for each other in vain.
            let sockets =
                (pair.gpus).map(|gpu| Some(self.network.endpoint(gpu)?.connection.is_socket()));
            if sockets[0] != sockets[1] {
                fail(
                    pair,
                    Setup,
                    "one GPU uses sockets, and the other does not".into(),
                );
            }
        }
        let timeout = self.setup.timeout.unwrap_or(TRAFFIC_TIMEOUT);
        self.ask(pairs, (NoTraffic, timeout), |_, _| vec![run(MIB, 1, false)]);
        self.read_connections(pairs);
    }

    /// A process that cannot leave its communicator ends, and is started again.
    fn leave(&mut self, mut gpus: Vec<usize>) {
        gpus.retain(|gpu| matches!(self.running.get(gpu), Some(Some(_))));
        // A communicator ends at both its GPUs.
        let peers = Vec::from_iter(gpus.iter().filter_map(|gpu| *self.running.get(gpu)?));
        gpus.extend(
            peers
                .into_iter()
                .filter(|gpu| self.running.contains_key(gpu)),
        );
        let timeout = TRAFFIC_TIMEOUT;
        let leave = |gpu| {
            (
                gpu,
                vec![forward(CollectiveCall::Leave { timeout }, timeout)],
            )
        };
        for (gpu, reply) in self.workers.try_call(gpus.into_iter().map(leave).collect()) {
            match reply {
                Ok(_) => self.running.insert(gpu, None),
                Err(_) => self.running.remove(&gpu),
            };
        }
    }

    /// A GPU that cannot start NCCL takes no further part.
    fn load(&mut self, pairs: &mut [&mut NetworkPair], timeout: Duration) {
        let load = CollectiveCall::Load {
            library: self.setup.library.clone(),
            // The child's standard output is a pipe from which its log is read.
            log_to_stderr: false,
            timeout,
        };
        let load = forward(load, timeout);
        let gpus = pairs
            .iter()
            .flat_map(|it| it.gpus)
            .filter(|gpu| !self.running.contains_key(gpu));
        let mut errors = BTreeMap::new();
        for (gpu, reply) in self
            .workers
            .try_call(gpus.map(|gpu| (gpu, vec![load.clone()])).collect())
        {
            match reply.map(|answers| pick!(answers, Collective).next()) {
                Ok(Some(CollectiveAnswer::Loaded { version, .. })) => {
                    let oldest = self.network.nccl_version.get_or_insert(version);
                    *oldest = version.min(*oldest);
                    self.running.insert(gpu, None);
                }
                Ok(_) => {}
                Err(error) => drop(errors.insert(gpu, error.message)),
            }
        }
        for pair in pairs {
            for (gpu, message) in pair
                .gpus
                .into_iter()
                .filter_map(|gpu| errors.remove_entry(&gpu))
            {
                self.exclude(gpu, &message);
                fail(pair, PairFailureKind::Setup, message);
            }
        }
    }

    fn exclude(&mut self, gpu: usize, message: &str) {
        if let Some(index) = self.network.index_of(gpu).filter(|_| !self.is_stopping()) {
            self.network.endpoints[index].error = Some(message.into());
        }
    }

    fn read_connections(&mut self, pairs: &[&mut NetworkPair]) {
        for (gpu, answers) in self.query(pairs, IsolatedCall::Connection) {
            let found = pick!(answers, Connection).next();
            if let (Some(found), Some(index)) = (found, self.network.index_of(gpu)) {
                let known = &mut self.network.endpoints[index].connection;
                if known.nics.is_empty() || !found.nics.is_empty() {
                    *known = found;
                }
            }
        }
    }

    /// Splits a wave so that no two pairs use a NIC at the same time.
    fn without_shared_nics<'b>(
        &self,
        pairs: Vec<&'b mut NetworkPair>,
        inventory: &Inventory,
    ) -> Vec<Vec<&'b mut NetworkPair>> {
        let nics = |&gpu: &usize| {
            let host = inventory.gpus.get(gpu).map(|it| it.host);
            let endpoint = self.network.endpoint(gpu).into_iter();
            endpoint
                .flat_map(|it| &it.connection.nics)
                .map(move |nic| (host, nic))
        };
        let mut taken = BTreeSet::new();
        let place = |pair: &'b mut NetworkPair| {
            let own = Vec::from_iter(pair.gpus.iter().flat_map(nics));
            let is_free = |turn: &usize| own.iter().all(|&nic| !taken.contains(&(nic, *turn)));
            let turn = (0..).find(is_free).unwrap_or(0);
            taken.extend(own.into_iter().map(|nic| (nic, turn)));
            (turn, pair)
        };
        group(pairs.into_iter().map(place)).into_values().collect()
    }

    /// Checks the data with a small size, whose time gives the size for the loops.
    fn time(&mut self, pairs: &mut [&mut NetworkPair]) {
        let limit = (PairFailureKind::NoTraffic, TRAFFIC_TIMEOUT);
        let (operation, seed) = (all_reduce(PROBE_BYTES), fastrand::u64(..));
        let probed = self.ask(pairs, limit, |_, _| {
            vec![
                CollectiveCall::Fill { operation, seed },
                run(PROBE_BYTES, 1, true),
                CollectiveCall::Verify { operation, seed },
            ]
        });
        let mut iterations = BTreeMap::new();
        for pair in pairs.iter_mut().filter(|it| it.failure.is_none()) {
            let mut answers = pair.gpus.iter().filter_map(|gpu| probed.get(gpu)?.last());
            if let Some(CollectiveAnswer::Wrong(wrong)) =
                answers.find(|it| **it != CollectiveAnswer::Wrong(0))
            {
                fail(
                    pair,
                    PairFailureKind::WrongData,
                    format!("{wrong} elements of a sum were wrong"),
                );
                continue;
            }
            let per_byte = seconds(pair, &probed)
                .first()
                .map_or(1.0, |it| it / PROBE_BYTES as f64);
            let size = ((OPERATION_SECONDS / per_byte) as u64 / MIB * MIB)
                .clamp(PROBE_BYTES, LARGEST_BYTES);
            let count = (LOOP_SECONDS / (per_byte * size as f64))
                .ceil()
                .clamp(1.0, 100.0);
            pair.size = Some(size);
            iterations.insert(pair.gpus, (size, count as u32));
        }
        self.cpu_waits(pairs);
        let timed = self.ask(pairs, limit, |pair, _| {
            let one = iterations
                .get(&pair.gpus)
                .map(|&(size, count)| run(size, count, true));
            one.map_or_default(|it| vec![it; LOOPS])
        });
        let waits = self.cpu_waits(pairs);
        for pair in pairs.iter_mut().filter(|it| it.failure.is_none()) {
            let seconds = seconds(pair, &timed);
            let best = seconds.iter().copied().reduce(f64::min);
            let Some((best, &(size, count))) = best.zip(iterations.get(&pair.gpus)) else {
                continue;
            };
            pair.rate = Some(size as f64 / best / 1e9);
            let total = seconds.iter().sum::<f64>() * f64::from(count);
            let [one, other] = (pair.gpus).map(|gpu| Some((waits.get(&gpu)? / total).min(1.0)));
            pair.cpu_wait = one.zip(other).map(Into::into);
        }
    }

    /// The seconds for which each GPU's NCCL has waited for a CPU since the last call.
    fn cpu_waits(&mut self, pairs: &[&mut NetworkPair]) -> BTreeMap<usize, f64> {
        let seconds =
            |(gpu, answers): (usize, Vec<_>)| Some((gpu, pick!(answers, Seconds).next()?));
        let answers = self.query(pairs, IsolatedCall::CpuWait);
        answers.filter_map(seconds).collect()
    }

    /// Asks each GPU of the pairs about its process. One that fails has no answers.
    fn query(
        &mut self,
        pairs: &[&mut NetworkPair],
        call: IsolatedCall,
    ) -> impl Iterator<Item = (usize, Vec<Answer>)> + use<> {
        let gpus = pairs.iter().flat_map(|it| it.gpus);
        let orders = gpus.map(|gpu| (gpu, vec![Call::Isolated(call.clone())]));
        let replies = self.workers.try_call(orders.collect()).into_iter();
        replies.map(|(gpu, reply)| (gpu, reply.unwrap_or_default()))
    }

    /// Sends each GPU of the pairs that have not failed its calls, given its rank in the pair.
    /// Each call has the time limit, and an error fails the pair with that kind.
    fn ask(
        &mut self,
        pairs: &mut [&mut NetworkPair],
        (kind, timeout): (PairFailureKind, Duration),
        calls: impl Fn(&NetworkPair, usize) -> Vec<CollectiveCall>,
    ) -> Answers {
        let mut orders = BTreeMap::new();
        for pair in pairs
            .iter()
            .filter(|it| it.failure.is_none() && !self.workers.is_stopping())
        {
            for (rank, gpu) in pair.gpus.into_iter().enumerate() {
                let calls = calls(pair, rank);
                if let Some(index) = self.network.index_of(gpu) {
                    self.network.endpoints[index].sent_bytes +=
                        calls.iter().map(bytes_sent).sum::<u64>();
                }
                orders.insert(
                    gpu,
                    calls.into_iter().map(|it| forward(it, timeout)).collect(),
                );
            }
        }
        let (mut replies, mut answers) = (self.workers.try_call(orders), Answers::new());
        for pair in pairs {
            let mut errors = Vec::new();
            for (gpu, reply) in pair
                .gpus
                .into_iter()
                .filter_map(|gpu| replies.remove_entry(&gpu))
            {
                match reply {
                    Ok(reply) => drop(answers.insert(gpu, pick!(reply, Collective).collect())),
                    Err(error) => errors.push((gpu, error)),
                }
            }
            // The end that only waited has the least to tell.
            errors.sort_by_key(|(_, error)| error.kind == ErrorKind::Overdue);
            let Some((gpu, error)) = errors.into_iter().next() else {
                continue;
            };
            if self.workers.error(gpu).is_some() {
                self.exclude(gpu, &error.message);
            }
            use ErrorKind::{Disconnected, Network, Overdue, Unreachable};
            let is_networks = matches!(error.kind, Disconnected | Network | Overdue | Unreachable);
            fail(
                pair,
                if is_networks {
                    kind
                } else {
                    PairFailureKind::Setup
                },
                error.message,
            );
        }
        answers
    }
}

fn fail(pair: &mut NetworkPair, kind: PairFailureKind, message: String) {
    pair.failure.get_or_insert(PairFailure { kind, message });
}

fn forward(call: CollectiveCall, timeout: Duration) -> Call {
    Call::Isolated(IsolatedCall::Forward { call, timeout })
}

fn all_reduce(bytes: u64) -> Operation {
    Operation::new(Collective::AllReduce).sized(bytes, 2)
}

fn run(bytes: u64, iterations: u32, in_step: bool) -> CollectiveCall {
    /// The limit of the process ends a loop, since that is quicker than NCCL's abort.
    const NEVER: Duration = Duration::from_secs(30 * 24 * 3600);
    CollectiveCall::Run {
        operation: all_reduce(bytes),
        pace: Pace {
            iterations,
            in_step,
            ..Pace::once(NEVER)
        },
    }
}

fn bytes_sent(call: &CollectiveCall) -> u64 {
    match call {
        CollectiveCall::Run { operation, pace } => operation.bytes(2) * u64::from(pace.iterations),
        _ => 0,
    }
}

/// For each loop, the time of one operation at the slower GPU.
fn seconds(pair: &NetworkPair, answers: &Answers) -> Vec<f64> {
    let [one, other] = pair.gpus.map(|gpu| {
        answers
            .get(&gpu)
            .into_iter()
            .flatten()
            .filter_map(|answer| match answer {
                CollectiveAnswer::Ran(times) => Some(times.seconds.max(1e-9)),
                _ => None,
            })
    });
    one.zip(other).map(|(one, other)| one.max(other)).collect()
}
