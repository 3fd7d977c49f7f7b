//! On generated machines, every plan runs on the strict simulator, and every cell holds the rate
//! of the right link. What each test should measure is stated here by its name alone.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use fastrand::Rng;
use linkgauge::catalog::{TESTS, Test};
use linkgauge::gpu::sim::{BUILT_IN, Machine};
use linkgauge::measure::Runner;
use linkgauge::plan::{Scope, plan, waves};
use linkgauge::ranks::{Slot, Workers, roster};
use linkgauge::report::{Cell, Command, MIB, Origin, Report, Settings};
use linkgauge::topology::Topology;

const ENGINES: [&str; 3] = ["ce", "sm", "tma"];

/// Runs the tests, with a rank for each GPU if `ranks`. None may fail, and nothing may leak.
fn measure(
    file: &str,
    tests: &[&Test],
    ranks: bool,
    concurrent: bool,
    size: u64,
) -> Vec<Vec<Cell>> {
    let machine = Machine::from_toml("generated", file).unwrap();
    let slot = |gpu| {
        let rank = ranks.then_some(gpu);
        let device = machine.device(gpu, rank.unwrap_or(0));
        Slot { device, rank }
    };
    let slots = (0..machine.gpu_count()).map(slot).collect();
    let mut workers = Workers::new(slots, machine.clock(), 0.0, Arc::default());
    let mut inventory = roster(&mut workers);
    let scope = Scope {
        one_at_a_time: !concurrent,
        ..Scope::whole(&inventory)
    };
    let settings = Settings::default();
    let mut runner = Runner::open(workers, &mut inventory, &scope.gpus, settings);
    let report = Report::new(Command::Run, Origin::Measured, inventory.clone());
    let topology = Topology::new(&report);
    let cells_of = |test: &&Test| {
        let loads = plan(test, &inventory, &scope).unwrap_or_default();
        let waves = waves(loads, &topology, &scope);
        let loads = waves
            .iter()
            .flat_map(|wave| runner.measure(wave, size, &inventory));
        let cells: Result<Vec<_>, _> = loads.collect();
        cells
            .unwrap_or_else(|failure| panic!("{}: {failure:?}\n{file}", test.name))
            .concat()
    };
    let cells = tests.iter().map(cells_of).collect();
    drop(runner);
    assert_eq!(machine.leaks(), [""; 0], "{file}");
    cells
}

/// All tests on a few GPUs. Larger machines share them out, since their cells are many.
fn tests_for(gpus: usize) -> Vec<&'static Test> {
    let every = if gpus <= 4 { 1 } else { 12 };
    TESTS.iter().skip(gpus % every).step_by(every).collect()
}

/// For each GPU, those that it can reach: all, or any set at all.
fn peer_matrix(rng: &mut Rng, gpus: usize, whole: bool) -> Vec<Vec<usize>> {
    let density = if whole { 1.0 } else { rng.f64() };
    let peers_of = |gpu| {
        (0..gpus)
            .filter(|&peer| peer != gpu && rng.f64() < density)
            .collect()
    };
    (0..gpus).map(peers_of).collect()
}

#[test]
fn every_plan_runs_on_the_strict_simulator() {
    for gpus in 1..=16 {
        let mut rng = Rng::with_seed(gpus as u64);
        let base = BUILT_IN[gpus % BUILT_IN.len()].0;
        let hosts = if base == "gb200-nvl72" && gpus % 2 == 0 {
            2
        } else {
            1
        };
        let whole = hosts > 1 || rng.bool();
        let mut file = format!(
            "base = '{base}'\nseed = {gpus}\nhosts = {hosts}\ngpus = {}\npeers = {:?}\n",
            gpus / hosts,
            peer_matrix(&mut rng, gpus, whole),
        );
        if hosts == 1 {
            let (group, odd) = (rng.choice([0, 0, 2, 4]).unwrap(), rng.usize(..gpus));
            writeln!(file, "nvlink.direct_group = {group}").unwrap();
            writeln!(file, "override = [{{ gpus = [{odd}], like = 'hgx-a100' }}]").unwrap();
        }
        let ranks = hosts > 1 || (gpus > 1 && rng.bool());
        let size = rng.u64(256 * MIB..768 * MIB);
        let cells = measure(&file, &tests_for(gpus), ranks, rng.bool(), size).concat();
        assert!(cells.len() >= gpus, "{file}");
        assert!(cells.iter().all(|cell| cell.value.is_normal()), "{file}");
    }
}

#[test]
fn ten_gpus_without_nvswitch_get_every_pair_and_no_total() {
    let names = ["device_to_device_memcpy_read_ce", "all_to_one_write_ce"];
    let tests: Vec<&Test> = (TESTS.iter().filter(|test| names.contains(&test.name))).collect();
    for (ranks, hidden) in [(false, false), (true, false), (false, true)] {
        let file = format!("base = 'pcie-4x'\ngpus = 10\nhost.virtual_machine = {hidden}");
        let cells = measure(&file, &tests, ranks, false, 64 * MIB);
        assert_eq!((cells[0].len(), cells[1].len()), (90, 0));
    }
}

/// A GPU, or `None` for the host.
type End = Option<usize>;

/// One direction of one path, for one engine.
struct Link {
    /// When the receiving GPU does the work.
    read: f64,
    /// When the sending GPU does.
    write: f64,
    /// A copy within one GPU.
    copy: f64,
    latency: f64,
}

/// A machine on which each link has rates of its own, too low to fill anything that links share.
struct Wiring {
    peers: Vec<Vec<usize>>,
    links: BTreeMap<(End, End, &'static str), Link>,
}

impl Wiring {
    fn new(rng: &mut Rng, gpus: usize, whole: bool) -> Self {
        let ends = || (0..gpus).map(Some).chain([None]);
        let paths = ends().flat_map(|from| ends().map(move |to| (from, to)));
        let keys = (paths.filter(|&path| path != (None, None)))
            .flat_map(|(from, to)| ENGINES.map(|engine| (from, to, engine)));
        let link = |key| {
            let [read, write, copy, slowness] = [(); 4].map(|()| 4.0 + 8.0 * rng.f64());
            let latency = 200.0 * slowness;
            (
                key,
                Link {
                    read,
                    write,
                    copy,
                    latency,
                },
            )
        };
        Self {
            links: keys.map(link).collect(),
            peers: peer_matrix(rng, gpus, whole),
        }
    }

    fn file(&self) -> String {
        let mut file = format!(
            "base = 'hgx-h100'\nnoise = 0\ngpus = {}\npeers = {:?}\nnvlink.both_ways = 1\n\
             host_link.both_ways = {{ to_device = 1, to_host = 1, split = 1 }}\n",
            self.peers.len(),
            self.peers,
        );
        for (&(from, to, engine), link) in &self.links {
            let [from, to] =
                [from, to].map(|end| end.map_or("'host'".into(), |gpu| gpu.to_string()));
            let Link {
                read,
                write,
                copy,
                latency,
            } = link;
            writeln!(
                file,
                "[[link]]\nfrom = {from}\nto = {to}\nengine = '{engine}'"
            )
            .unwrap();
            writeln!(file, "read = {read}\nwrite = {write}\nrate = {copy}").unwrap();
            writeln!(file, "latency_ns = {latency}").unwrap();
        }
        file
    }

    /// The results that add up to the cell at row `r` and column `c`. None if there is no cell.
    fn expected(&self, name: &str, r: usize, c: usize) -> Vec<f64> {
        let gpus = self.peers.len();
        let (stem, engine) = match name.rsplit_once('_').unwrap() {
            (stem, engine) if ENGINES.contains(&engine) => (stem, engine),
            (_, "reduce") => (name, "sm"),
            _ => (name, "ce"),
        };
        let link = |from, to| &self.links[&(from, to, engine)];
        let between = |from, to| link(Some(from), Some(to));
        let reaches = |gpu: usize, peer| self.peers[gpu].contains(&peer);
        let pull = |gpu, peer| reaches(gpu, peer).then(|| between(peer, gpu).read);
        let push = |gpu, peer| reaches(gpu, peer).then(|| between(gpu, peer).write);
        let each =
            |rate: &dyn Fn(usize) -> Option<f64>| (0..gpus).filter_map(rate).collect::<Vec<_>>();
        let slowest = |rates: Vec<f64>| rates.into_iter().reduce(f64::min);
        // Equal copies from a common start to the last finish.
        let window = |rates: Vec<f64>| Some(rates.len() as f64 * slowest(rates)?);
        let total = |rates: Vec<f64>| rates.into_iter().reduce(|sum, rate| sum + rate);
        let both = |one: Option<f64>, other| one.zip(other).map_or_default(|(a, b)| vec![a, b]);
        let multicast = self.peers.iter().all(|peers| peers.len() == gpus - 1);
        let broadcast = |gpu| slowest(each(&|peer| push(gpu, peer))).filter(|_| multicast);
        let (to_device, to_host) = (link(None, Some(c)).read, link(Some(c), None).write);

        let multinode = stem.starts_with("multinode_");
        let number = match stem.trim_start_matches("multinode_") {
            _ if multinode && gpus == 1 => None,
            "device_to_device_latency_counted" => None,
            "device_to_device_memcpy_read" => pull(r, c),
            "device_to_device_memcpy_write" => push(r, c),
            "device_to_device_bidirectional_memcpy_read" => return both(pull(r, c), pull(c, r)),
            "device_to_device_bidirectional_memcpy_write" if multinode => {
                return both(push(c, r), push(r, c));
            }
            "device_to_device_bidirectional_memcpy_write" => return both(push(r, c), push(c, r)),
            "device_to_device_latency" => reaches(r, c).then(|| between(c, r).latency),
            "bisect_write" => push(r, (r + gpus / 2) % gpus).filter(|_| c == 0),
            _ if r > 0 => None,
            "all_to_one_write" => window(each(&|peer| push(peer, c))),
            "all_to_one_read" => window(each(&|peer| pull(peer, c))),
            "one_to_all_write" => window(each(&|peer| push(c, peer))),
            "one_to_all_read" => window(each(&|peer| pull(c, peer))),
            "device_to_device_all_to_one_write" => total(each(&|peer| push(peer, c))),
            "device_to_device_all_from_one_read" => total(each(&|peer| pull(peer, c))),
            "device_to_device_broadcast_one_to_all" => broadcast(c),
            "device_local_copy" => Some(between(c, c).copy),
            "device_local_read" => Some(between(c, c).read),
            "device_local_write" => Some(between(c, c).write),
            "device_local_latency" => Some(between(c, c).latency),
            "host_device_latency" => Some(link(None, Some(c)).latency),
            // Split-warp moves both halves in step.
            host if host.contains("bidirectional") && engine == "sm" => {
                Some(to_device.min(to_host))
            }
            host if host.starts_with("host_to_") => Some(to_device),
            host if host.contains("_to_host_") => Some(to_host),
            _ if c > 0 || !multicast => None,
            "device_to_device_broadcast_all_to_all" => total(each(&broadcast)),
            "multicast_fabric_put" => broadcast(0).filter(|_| engine == "sm"),
            "multicast_reduce" => slowest(each(&|peer| pull(0, peer))),
            _ => panic!("nothing is stated for {name}"),
        };
        number.into_iter().collect()
    }
}

#[test]
fn every_cell_holds_the_rate_of_its_link_direction_and_initiator() {
    let machines = (1..=16)
        .map(|gpus| (gpus, gpus % 4 == 3))
        .chain([(4, true)]);
    for (seed, (gpus, whole)) in (0..).zip(machines) {
        let mut rng = Rng::with_seed(seed);
        let (wiring, tests) = (Wiring::new(&mut rng, gpus, whole), tests_for(gpus));
        let measured = measure(&wiring.file(), &tests, gpus > 1, rng.bool(), 64 * MIB);
        for (test, cells) in tests.iter().zip(measured) {
            for (row, column) in (0..gpus * gpus).map(|at| (at / gpus, at % gpus)) {
                let expected = wiring.expected(test.name, row, column);
                let here = cells
                    .iter()
                    .filter(|cell| (cell.row, cell.column) == (row, column));
                let found: Vec<&Cell> = here.collect();
                let context = format!(
                    "seed {seed}, {} at {row}, {column}: {expected:?} {found:?}",
                    test.name
                );
                assert_eq!(found.len(), expected.len().min(1), "{context}");
                let near = |found: f64, expected: f64| (found / expected - 1.0).abs() < 0.002;
                for cell in found {
                    assert!(near(cell.value, expected.iter().sum()), "{context}");
                    if let [first, second] = expected[..] {
                        let flows =
                            near(cell.flows[0].value, first) && near(cell.flows[1].value, second);
                        assert!(flows, "{context}");
                    }
                }
            }
        }
    }
}
