//! Which loads run together and which take turns, on simulated machines.

use std::sync::{Arc, Mutex};

use linkgauge::catalog;
use linkgauge::gpu::sim::Machine;
use linkgauge::gpu::{Call, Op, Span, Transfer};
use linkgauge::measure::Measured;
use linkgauge::plan::{Scope, plan, waves};
use linkgauge::report::{Cell, Change, FailureKind, MIB, Report, Settings, Status};
use linkgauge::topology::Topology;

use crate::support::{Bench, Tampered, run_on};

fn cells(report: &Report) -> impl Iterator<Item = &Cell> {
    report.tests.iter().flat_map(|test| &test.cells)
}

/// The number of waves of a test.
fn wave_count(machine: &str, flags: &str, test: &str) -> usize {
    let report = run_on(machine, &format!("-j -t 38 {flags}")).report();
    let (test, scope) = (
        catalog::by_name_or_index(test).unwrap(),
        Scope::whole(&report.inventory),
    );
    let loads = plan(test, &report.inventory, &scope).unwrap();
    waves(loads, &Topology::new(&report), &scope).len()
}

#[test]
fn pairs_on_nvlink_take_the_fewest_waves_that_use_no_gpu_twice() {
    for gpus in 2..=9_usize {
        let fewest = gpus * (gpus - 1) / (gpus / 2);
        let machine = format!("base = 'hgx-h100'\ngpus = {gpus}");
        assert_eq!(wave_count(&machine, "", "5"), fewest, "{gpus} GPUs");
    }
    let whole_board_in_a_vm = "base = 'hgx-h100'\nhost.virtual_machine = true";
    assert_eq!(wave_count(whole_board_in_a_vm, "", "5"), 14);
}

#[test]
fn loads_that_may_meet_in_a_socket_never_run_together() {
    for (machine, flags, test, expected) in [
        ("base = 'hgx-h100'", "", "0", 4),
        // The buffers may lie anywhere.
        ("base = 'hgx-h100'", "-d", "0", 8),
        ("base = 'hgx-h100'\nhost.virtual_machine = true", "", "0", 8),
        // Of twelve pairs, the two on each socket can run beside those on the other.
        ("base = 'pcie-4x'", "", "5", 10),
        ("base = 'pcie-4x'\nhost.virtual_machine = true", "", "5", 12),
    ] {
        assert_eq!(wave_count(machine, flags, test), expected, "{machine}");
    }
}

#[test]
fn a_cell_has_the_same_result_beside_others_as_alone() {
    for base in ["hgx-h100", "hgx-a100", "pcie-4x"] {
        let machine = format!("base = '{base}'\nnoise = 0");
        let measured = |flag| run_on(&machine, &format!("-j -t 0 3 18 4 23 32 39 {flag}")).report();
        let (together, alone) = (measured(""), measured("--one-at-a-time"));
        assert_eq!(together.experiments, []);
        assert!(cells(&together).any(|cell| cell.concurrent));
        assert_eq!(cells(&together).count(), cells(&alone).count());
        for (one, other) in cells(&together).zip(cells(&alone)) {
            let is_same = (one.value / other.value - 1.0).abs() < 1e-3;
            assert!(is_same && !other.concurrent, "{base}: {one:?} {other:?}");
        }
    }
}

#[test]
fn without_follow_ups_only_what_ran_beside_others_is_repeated() {
    let machine = "base = 'hgx-h100'\nfault = [{ kind = 'slow', gpu = 3, path = 'host' }]";
    let report = run_on(machine, "-j -t 0 8 --no-follow-up").report();
    let done = Vec::from_iter((report.experiments.iter()).map(|it| (&*it.test, &it.change)));
    assert_eq!(done, [("host_to_device_memcpy_ce", &Change::Repeat)]);
    assert!(!report.tests[0].cells[3].concurrent);
}

#[test]
fn the_drop_in_measures_a_low_cell_again_alone_before_it_prints_it() {
    // The plan cannot know that GPU 1 gets its buffer from the weak memory of GPU 0.
    let machine = "base = 'hgx-h100'\ngpus = 2\nnoise = 0\nhost.memory_rate = 60\n\
                   fault = [{ kind = 'remote-numa', gpu = 1 }]";
    let printed = run_on(machine, "nvbandwidth -t 0").stdout;
    assert!(printed.contains(" 55.3"), "{printed}");
    let beside_the_other = run_on(machine, "-j -t 0").report().experiments[0].value;
    assert!(beside_the_other < 35.0, "{beside_the_other}");
}

/// The outcome of each test when they take turns on one GPU, whose calls go through `tamper`.
fn in_turns(
    tests: &[&str],
    tamper: impl FnMut(&Call) -> Vec<Call> + Send + 'static,
) -> Vec<Measured> {
    let machine = Machine::from_toml("one", "base = 'hgx-h100'\ngpus = 1\nnoise = 0").unwrap();
    let device = machine.device(0, 0);
    let devices: Vec<Box<_>> = vec![Box::new(Tampered { device, tamper }) as _];
    Bench::new(devices, machine.clock(), Settings::default()).measure_in_turns(tests, SIZE)
}

const SIZE: u64 = 512 * MIB;

#[test]
fn host_copies_take_turns_and_fill_their_source_once() {
    let ops = Arc::new(Mutex::new(String::new()));
    let seen = ops.clone();
    let measured = in_turns(&["0", "1", "10"], move |call| {
        let is_host = |span: &Span| span.buffer.0 == 1;
        if let Call::Queue { op, .. } = call {
            seen.lock().unwrap().extend(match op {
                Op::Fill(span, _) => Some(if is_host(span) { 'F' } else { 'f' }),
                Op::Check(span, _) if span.bytes == SIZE => Some('?'),
                Op::Copy { transfer, .. } if transfer.source.bytes == SIZE => {
                    Some(if is_host(&transfer.source) { '>' } else { '<' })
                }
                _ => None,
            });
        }
        vec![call.clone()]
    });
    assert!(measured.iter().all(Result::is_ok));
    // In a buffer of this size, the copy to the host overwrites the source.
    assert_eq!(*ops.lock().unwrap(), "F>?f<?F>?><>><>");
}

#[test]
fn a_lone_host_copy_is_verified_after_its_last_sample() {
    let is_checked = Arc::new(Mutex::new(false));
    let seen = is_checked.clone();
    in_turns(&["0"], move |call| {
        if let Call::Queue { op, .. } = call {
            *seen.lock().unwrap() = matches!(op, Op::Check(..));
        }
        vec![call.clone()]
    });
    assert!(*is_checked.lock().unwrap());
}

#[test]
fn a_load_with_two_streams_takes_its_rounds_in_a_row() {
    let directions = Arc::new(Mutex::new(Vec::new()));
    let seen = directions.clone();
    in_turns(&["2", "3", "0"], move |call| {
        if let Call::Queue {
            stream: 1,
            op: Op::Copy { transfer, .. },
        } = call
        {
            seen.lock().unwrap().push(transfer.source.buffer.0);
        }
        vec![call.clone()]
    });
    let mut directions = directions.lock().unwrap();
    directions.dedup();
    assert_eq!(*directions, [0, 1]);
}

#[test]
fn a_source_that_is_not_filled_again_still_shows_a_short_copy() {
    // With a bidirectional test, the buffer has room to keep the source.
    let tests = ["0", "1", "2", "3", "16", "18", "10"];
    for (index, cut) in tests.iter().enumerate() {
        let host_fills = Arc::new(Mutex::new(0));
        let (counter, mut turns, mut is_checked) = (host_fills.clone(), 0, false);
        let measured = in_turns(&tests, move |call| {
            let mut call = call.clone();
            let shorten = |it: &mut Transfer| {
                (it.source, it.destination) = (it.source.prefix(MIB), it.destination.prefix(MIB));
            };
            if let Call::Queue { op, .. } = &mut call {
                // A first turn ends with its checks.
                let was_checked = std::mem::replace(&mut is_checked, matches!(op, Op::Check(..)));
                turns += usize::from(was_checked && !is_checked);
                match op {
                    Op::Fill(span, _) if span.buffer.0 == 1 => *counter.lock().unwrap() += 1,
                    Op::Copy { transfer, .. } if turns == index => shorten(transfer),
                    Op::SplitCopy(both) if turns == index => both.iter_mut().for_each(shorten),
                    _ => {}
                }
            }
            vec![call]
        });
        for (other, outcome) in measured.iter().enumerate() {
            let kind = outcome.as_ref().err().map(|failure| failure.kind);
            let expected = (other == index).then_some(FailureKind::WrongData);
            assert_eq!(kind, expected, "test {cut} was cut: {outcome:?}");
        }
        // After wrong data, the source is not trusted.
        let was_filled_again = *host_fills.lock().unwrap() > 1;
        assert_eq!(was_filled_again, !["1", "10"].contains(cut), "test {cut}");
    }
}

#[test]
fn a_gpu_that_hangs_in_one_turn_fails_that_test_and_none_before_it() {
    let sound = "base = 'hgx-h100'\ngpus = 1\n";
    let began = run_on(sound, "-j -t 0 1 16 17").report().inventory.gpus[0].readings[1].at_seconds;
    // The first turn of each test takes 20 ms.
    let hang = format!(
        "fault = [{{ kind = 'hang', gpu = 0, after_seconds = {} }}]",
        began + 0.045
    );
    let report = run_on(&format!("{sound}{hang}"), "-j -t 0 1 16 17").report();
    let statuses = Vec::from_iter(report.tests.iter().map(|test| test.status));
    use Status::{Failed, Passed};
    assert_eq!(statuses, [Passed, Passed, Failed, Failed]);
    assert_eq!(report.failures, []);
    assert!(cells(&report).all(|cell| cell.samples.len() == 1 && cell.value > 55.0));
}
