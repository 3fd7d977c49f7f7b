//! One runner for every cell: buffers, gate, sampling and verification.

mod chase;
pub mod collective;
mod copies;
mod estimate;
mod experiment;
mod lanes;
mod layout;
pub mod network;
mod nics;
mod pool;
mod round;
mod sampler;
mod schedule;
mod survey;
#[cfg(test)]
mod tests;
mod trial;
mod verify;

pub use layout::Needs;
pub use nics::read_nics;
pub use pool::MemoryShortage;

use std::collections::BTreeMap;
use std::time::Duration;

use crate::gpu::{Call, ErrorKind};
use crate::plan::{Action, Load};
use crate::ranks::{Workers, fabric, pick};
use crate::report::{
    Cell, Failure, FailureKind, GIB, Gpu, Inventory, MIB, Place, Placement, Report, Settings,
    TestResult,
};
use pool::Pool;
use trial::Trial;

/// The chain of a latency test: small enough for the TLB to stay warm.
pub const LATENCY_BYTES: u64 = 2 * MIB;

/// Runs loads on the workers' GPUs. It frees its buffers when dropped.
pub struct Runner {
    pub workers: Workers,
    /// Whether each survey also reads the NICs. Set it before a run on one host loads them.
    pub reads_nics: bool,
    settings: Settings,
    pool: Pool,
    /// The GPUs that take part.
    gpus: Vec<usize>,
    /// For each GPU, the bytes whose copying outlasts a look at its sensors.
    survey_loads: BTreeMap<usize, u64>,
}

/// The cells of a load, or why it has none.
pub type Measured = Result<Vec<Cell>, Failure>;

impl Runner {
    /// Takes a first reading of each of the `gpus`, then opens them all at once.
    pub fn open(
        mut workers: Workers,
        inventory: &mut Inventory,
        gpus: &[usize],
        settings: Settings,
    ) -> Self {
        let at_seconds = workers.elapsed();
        for (gpu, answers) in workers.call_each(gpus.iter().copied(), &[Call::Sense]) {
            for reading in pick!(answers, Reading) {
                survey::record(inventory, gpu, *reading, at_seconds);
            }
        }
        let open = Call::Open {
            near_gpu: !settings.disable_affinity,
        };
        workers.call_each(gpus.iter().copied(), &[open]);
        Self {
            pool: Pool::new(
                fabric::reaches(inventory, gpus),
                inventory.gpus.iter().map(|gpu| placement(gpu, &settings)),
            ),
            workers,
            reads_nics: inventory.hosts.len() > 1,
            settings,
            gpus: gpus.to_vec(),
            survey_loads: BTreeMap::new(),
        }
    }

    /// What is missing for these buffers to fit, if anything.
    pub fn shortage(&mut self, needs: &Needs, inventory: &Inventory) -> Option<MemoryShortage> {
        self.pool.shortage(&mut self.workers, needs, inventory)
    }

    /// Allocates for a whole run at once, and notes where the host buffers lie.
    pub fn reserve(&mut self, needs: &Needs, inventory: &mut Inventory) {
        // A lack of room or support comes up again with each load that it hinders.
        for ((gpu, _), error) in self.pool.provide(&mut self.workers, needs) {
            if error.kind == ErrorKind::Driver {
                self.workers.give_up(gpu, error);
            }
        }
        for (index, gpu) in inventory.gpus.iter_mut().enumerate() {
            gpu.host_pages = self.pool.host_pages(index);
        }
    }

    /// Measures loads that share no GPU, all at the same time, with buffers of `size` bytes.
    /// An interruption leaves a load with no cells.
    pub fn measure(&mut self, wave: &[Load], size: u64, inventory: &Inventory) -> Vec<Measured> {
        self.measure_in_turns(&[(wave, size)], inventory, false)
            .concat()
    }

    /// Measures each wave at its size. Several must be copies between host and GPU. They take
    /// turns, so that other load on the host, which comes and goes, meets few samples of any cell.
    /// With `may_prolong`, one-way copies also get more samples while that load moves them.
    pub fn measure_in_turns(
        &mut self,
        waves: &[(&[Load], u64)],
        inventory: &Inventory,
        may_prolong: bool,
    ) -> Vec<Vec<Measured>> {
        let mut needs = Needs::default();
        for &(wave, size) in waves {
            needs.include(wave, size);
        }
        let mut obstacles = self.pool.provide(&mut self.workers, &needs);
        let mut trials: Vec<Vec<Trial>> = Vec::new();
        for &(wave, size) in waves {
            obstacles.extend(self.pool.connect(&mut self.workers, wave, inventory));
            let (_, mut ends) = layout::lay_out(wave, size);
            for (load, ends) in wave.iter().zip(&mut ends) {
                if matches!(load.action, Action::Copy | Action::SplitCopy) {
                    let held = |place| self.pool.held(place);
                    ends.iter_mut().for_each(|it| it.keep_apart(held));
                }
            }
            let trial = |(load, ends)| Trial::new(load, size, ends, inventory, &obstacles);
            trials.push(wave.iter().zip(ends).map(trial).collect());
        }
        let action = trials.iter().flatten().next().map(|it| it.load.action);
        if let Some(Action::Chase { cached }) = action {
            for trials in &mut trials {
                chase::measure(&mut self.workers, trials, &self.settings, cached);
            }
        } else {
            copies::measure(&mut self.workers, &mut trials, &self.settings, may_prolong);
        }
        let stopping = self.workers.is_stopping();
        let finish = |trials: Vec<Trial>| {
            let concurrent = trials.len() > 1;
            let finish = |trial: Trial| trial.finish(concurrent, stopping);
            trials.into_iter().map(finish).collect()
        };
        trials.into_iter().map(finish).collect()
    }

    /// Adds the GPUs that broke, and of which the report does not yet tell, to its own failures.
    pub fn note_failures(&self, report: &mut Report) {
        for &gpu in &self.gpus {
            let failure = (self.workers.error(gpu))
                .map(|error| trial::failure_of(&report.inventory, vec![gpu], error))
                .filter(|it| it.is_breakdown() && !tells_of(report, gpu, it.kind));
            report.failures.extend(failure);
        }
    }
}

/// Before the GPUs are opened: has their host buffers made ready meanwhile.
pub fn prepare_host_buffers(
    workers: &mut Workers,
    needs: &Needs,
    inventory: &Inventory,
    settings: &Settings,
) {
    /// Whether the buffers fit is decided later, and must not turn on their being there already.
    const HEADROOM: u64 = 4;
    let buffers = needs
        .bytes
        .iter()
        .filter_map(|(place, &bytes)| match *place {
            Place::Host(index) => Some((index, inventory.gpus.get(index)?, bytes)),
            _ => None,
        });
    let mut totals = BTreeMap::<usize, u64>::new();
    for (_, gpu, bytes) in buffers.clone() {
        *totals.entry(gpu.host).or_default() += bytes;
    }
    let order = |(index, gpu, bytes): (usize, &Gpu, u64)| {
        let call = Call::PrepareHost {
            bytes,
            placement: placement(gpu, settings),
            near_gpu: !settings.disable_affinity,
            least_free: HEADROOM * totals[&gpu.host].max(GIB),
        };
        (index, vec![call])
    };
    workers.try_call(buffers.map(order).collect());
}

/// Where a GPU's host buffer should lie.
fn placement(gpu: &Gpu, settings: &Settings) -> Placement {
    Placement {
        numa_node: gpu.numa_node.filter(|_| !settings.disable_affinity),
        small_pages: false,
    }
}

fn tells_of(report: &Report, gpu: usize, kind: FailureKind) -> bool {
    let names_it = |it: &Failure| it.is_breakdown() && it.gpus.contains(&gpu);
    // The other ranks of a collective hang as they wait for the one that failed, or for the network.
    let left_it_waiting = |it: &Failure| {
        kind == FailureKind::Hang
            && (it.is_breakdown() || it.cause.is_some() || !it.gpus.contains(&gpu))
    };
    let in_test = |test: &TestResult| {
        let is_collective = test.collective.is_some();
        (test.failures.iter()).any(|it| names_it(it) || (is_collective && left_it_waiting(it)))
    };
    report.failures.iter().any(names_it) || report.tests.iter().any(in_test)
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.workers.clear_errors();
        self.pool.release(&mut self.workers);
    }
}

/// How long to wait for work that moves `bytes` before the GPU counts as hung.
fn timeout(bytes: u64) -> Duration {
    /// A single Gen1 lane, less its overhead and a margin.
    const SLOWEST_BYTES_PER_SECOND: u64 = 150_000_000;
    Duration::from_secs(10 + bytes / SLOWEST_BYTES_PER_SECOND)
}
