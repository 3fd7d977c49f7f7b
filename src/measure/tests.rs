//! The runner against habits of real machines that the simulator does not have.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::*;
use crate::catalog;
use crate::gpu::sim::Machine;
use crate::gpu::{Answer, Device, ErrorKind, GpuError, Op};
use crate::plan::{Scope, plan};
use crate::ranks::{Slot, roster};
use crate::report::Place;

/// A simulated GPU whose calls go through `habit`.
struct Habitual<F> {
    gpu: usize,
    device: Box<dyn Device>,
    habit: F,
}

type Reply = Result<Answer, GpuError>;

impl<F: FnMut(usize, &mut dyn Device, &Call) -> Reply + Send> Device for Habitual<F> {
    fn call(&mut self, call: &Call) -> Reply {
        (self.habit)(self.gpu, &mut *self.device, call)
    }
}

fn open(
    machine: &Machine,
    stop: Arc<AtomicBool>,
    habit: impl FnMut(usize, &mut dyn Device, &Call) -> Reply + Send + Clone + 'static,
) -> (Runner, Inventory) {
    let gpus = Vec::from_iter(0..machine.gpu_count());
    let slot = |&gpu: &usize| {
        let (device, habit) = (machine.device(gpu, 0), habit.clone());
        let device = Box::new(Habitual { gpu, device, habit });
        Slot { device, rank: None }
    };
    let slots = gpus.iter().map(slot).collect();
    let mut workers = Workers::new(slots, machine.clock(), 0.0, stop);
    let mut inventory = roster(&mut workers);
    let runner = Runner::open(workers, &mut inventory, &gpus, Settings::default());
    (runner, inventory)
}

#[test]
fn ten_gpus_on_pcie_copy_with_access_both_ways_and_at_most_eight_peers() {
    const GPUS: usize = 10;
    let machine = Machine::from_toml("ten", "base = 'pcie-4x'\ngpus = 10").unwrap();
    let access = Arc::new(Mutex::new([[false; GPUS]; GPUS]));
    let (mut runner, inventory) = open(&machine, Arc::default(), move |gpu, device, call| {
        let mut access = access.lock().unwrap();
        let owner = |id| (0..GPUS).find(|&peer| layout::imported_from(peer) == id);
        let refusal = |why| Err(GpuError::new(ErrorKind::Unavailable, why));
        if let Call::Import { buffer, .. } | Call::Free(buffer) = *call
            && let Some(peer) = owner(buffer)
        {
            access[gpu][peer] = matches!(call, Call::Import { .. });
            let peers = |a: usize| (0..GPUS).filter(|&b| access[a][b] || access[b][a]).count();
            if peers(gpu).max(peers(peer)) > 8 {
                return refusal("too many peers");
            }
        } else if let Call::Queue {
            op: Op::Copy { transfer, .. },
            ..
        } = call
            && owner(transfer.source.buffer).is_some_and(|peer| !access[peer][gpu])
        {
            return refusal("access is enabled one way only");
        }
        device.call(call)
    });
    let planned = |name, gpus| {
        let scope = Scope {
            gpus: (0..gpus).collect(),
            ..Scope::default()
        };
        plan(catalog::by_name(name).unwrap(), &inventory, &scope)
    };
    assert!(
        planned("all_to_one_read_ce", GPUS)
            .unwrap_err()
            .contains("at most 8 peers")
    );
    for (name, gpus, cells) in [
        ("device_to_device_memcpy_read_ce", GPUS, 90),
        ("one_to_all_read_ce", 9, 9),
    ] {
        let loads = planned(name, gpus).unwrap();
        let measured = (loads.chunks(1)).flat_map(|it| runner.measure(it, 128 * MIB, &inventory));
        assert_eq!(measured.flat_map(Result::unwrap).count(), cells);
    }
    drop(runner);
    assert_eq!(machine.leaks(), [""; 0]);
}

#[test]
fn the_load_outlasts_sensors_that_are_slow_to_answer() {
    let machine = Machine::from_toml("slow", "base = 'hgx-h100'\ngpus = 1").unwrap();
    let (mut runner, mut inventory) = open(&machine, Arc::default(), |_, device, call| {
        // A reading takes the simulator 2 ms.
        let times = if *call == Call::Sense { 200 } else { 1 };
        (1..times).try_for_each(|_| device.call(call).map(drop))?;
        device.call(call)
    });
    let mut needs = Needs::default();
    for place in [Place::Host(0), Place::Gpu(0)] {
        needs.at_least(place, 64 * MIB);
    }
    runner.reserve(&needs, &mut inventory);
    runner.survey(&mut inventory);
    assert!(inventory.gpus[0].readings.last().unwrap().under_load);
}

#[test]
fn an_interruption_at_any_call_is_no_failure() {
    for name in [
        "device_to_device_memcpy_write_ce",
        "device_local_write_sm",
        "host_device_latency_sm",
    ] {
        for moment in 0..40 {
            let file = "base = 'hgx-h100'\ngpus = 2\ngpu.sm_count = 8";
            let machine = Machine::from_toml("interrupted", file).unwrap();
            let (stop, mut calls) = (Arc::<AtomicBool>::default(), 0);
            let (mut runner, inventory) = open(&machine, stop.clone(), move |_, device, call| {
                stop.fetch_or(calls == moment, SeqCst);
                calls += 1;
                device.call(call)
            });
            let test = catalog::by_name(name).unwrap();
            let loads = plan(test, &inventory, &Scope::whole(&inventory)).unwrap();
            let measured = runner.measure(&loads[..1], 64 * MIB, &inventory);
            assert!(measured[0].is_ok(), "{name} at {moment}: {measured:?}");
        }
    }
}

#[test]
fn an_interruption_in_a_further_turn_leaves_every_result() {
    let file = "base = 'hgx-h100'\ngpus = 1\nnoise = 10";
    let machine = Machine::from_toml("busy", file).unwrap();
    let (stop, mut rounds) = (Arc::<AtomicBool>::default(), 0);
    let (mut runner, inventory) = open(&machine, stop.clone(), move |_, device, call| {
        rounds += usize::from(matches!(call, Call::OpenGate { .. }));
        stop.fetch_or(rounds == 33, SeqCst);
        device.call(call)
    });
    let test = catalog::by_name("host_to_device_memcpy_ce").unwrap();
    let loads = plan(test, &inventory, &Scope::whole(&inventory)).unwrap();
    let measured = runner.measure_in_turns(&[(&loads[..], 512 * MIB); 4], &inventory, true);
    assert!(runner.workers.is_stopping());
    let cells = measured.concat().into_iter().flat_map(Result::unwrap);
    assert_eq!(cells.count(), 4);
}
