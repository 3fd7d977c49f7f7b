//! How many samples host copies get when their rates scatter, on simulated machines.

use std::collections::BTreeSet;

use linkgauge::report::{Cell, Change, Finding, Report, Severity, Status};

use crate::support::run_on;

/// Samples scatter by 2%, nearly as they do beside twelve threads that copy memory.
const BUSY: &str = "gpus = 1\nnoise = 10";

/// As many samples of 512 MiB as a cell can have without further turns.
const USUAL: usize = 7;

fn measured(machine: &str, arguments: &str) -> Report {
    let machine = format!("base = 'hgx-h100'\n{machine}");
    run_on(&machine, &format!("{arguments} -j")).report()
}

/// The first test's first cell, and its repeat.
fn with_repeat(report: &Report) -> (&Cell, &Cell) {
    let repeat = &report.experiments[0];
    assert_eq!(repeat.change, Change::Repeat);
    (&report.tests[0].cells[0], repeat.cell().unwrap())
}

fn sample_counts(report: &Report) -> Vec<usize> {
    let cells = report.tests.iter().flat_map(|test| &test.cells);
    cells.map(|cell| cell.samples.len()).collect()
}

#[test]
fn all_one_way_copies_get_more_turns_and_no_other_does() {
    for seed in 0..20 {
        let report = measured(&format!("{BUSY}\nseed = {seed}"), "-t 0 1 8 10 16 17 2 18");
        for (test, count) in report.tests.iter().zip(sample_counts(&report)) {
            let is_one_way = !test.name.contains("bidirectional");
            assert_eq!(count > USUAL, is_one_way, "{}, seed {seed}", test.name);
        }
    }
}

#[test]
fn a_small_scatter_calls_for_no_further_turns() {
    for seed in 0..20 {
        let machine = format!("gpus = 1\nnoise = 3\nseed = {seed}");
        let counts = sample_counts(&measured(&machine, "-t 0 1 8 10 16 17"));
        assert!(counts.iter().all(|&count| count <= USUAL), "{counts:?}");
    }
}

#[test]
fn a_given_count_and_a_sweep_get_no_further_turns() {
    assert_eq!(sample_counts(&measured(BUSY, "-t 0 1 -i 3")), [3, 3]);
    let counts = sample_counts(&measured(BUSY, "sweep -t 0 --from 512M --to 512M"));
    assert!(counts[0] <= USUAL, "{counts:?}");
}

#[test]
fn a_long_check_sees_a_fall_in_the_round_in_which_it_comes() {
    let machine = "base = 'gh200'\n\
        fault = [{ kind = 'slow', gpu = 0, path = 'host', share = 0.3, after_seconds = 1.8 }]";
    let report = run_on(machine, "check --duration 4s -j").report();
    let is_fault = |it: &Finding| it.code == "drift" && it.severity == Severity::Fault;
    assert!(report.findings.iter().any(is_fault));
}

#[test]
fn the_turns_end_at_their_time_caps() {
    // A sample of 4 GiB takes 78 ms, and 0.5 s hold seven.
    let counts = sample_counts(&measured(BUSY, "-t 0 -b 4096"));
    assert_eq!(counts, [7]);
    // Eight of 2 GiB take 0.32 s, and 3 s hold ten such turns.
    let counts = sample_counts(&measured(BUSY, "-t 0 1 8 10 16 17 24 26 -b 2048"));
    assert_eq!(counts, [10; 8]);
}

fn hung_after(seconds: f64, arguments: &str) -> Report {
    let hang = format!("fault = [{{ kind = 'hang', gpu = 0, after_seconds = {seconds} }}]");
    measured(&format!("{BUSY}\n{hang}"), arguments)
}

#[test]
fn in_the_further_turns_each_cell_follows_each_of_the_others() {
    const TESTS: &str = "-t 0 1 16";
    let ended = measured(BUSY, TESTS).elapsed_seconds;
    // A hang fails the test that is running.
    let running = |step: u32| {
        let tests = hung_after(ended - 0.1 - 0.008 * f64::from(step), TESTS).tests;
        tests.iter().position(|it| it.status == Status::Failed)
    };
    let mut order = Vec::from_iter((0..30).filter_map(running));
    order.dedup();
    assert_eq!(BTreeSet::from_iter(order.windows(2)).len(), 6, "{order:?}");
}

#[test]
fn a_gpu_that_hangs_in_a_further_turn_leaves_the_other_results() {
    let ended = measured(BUSY, "-t 0 1 16 17").elapsed_seconds;
    let report = hung_after(ended - 0.1, "-t 0 1 16 17");
    let failed = report.tests.iter().filter(|it| it.status == Status::Failed);
    assert_eq!(failed.count(), 1);
    let counts = sample_counts(&report);
    assert!(counts.len() == 3 && counts[0] > USUAL, "{counts:?}");
}

const NARROW: &str = "{ kind = 'pcie-width', gpu = 0, lanes = 8 }";

#[test]
fn a_short_repeat_that_agrees_leaves_the_longer_result() {
    let report = measured(&format!("{BUSY}\nfault = [{NARROW}]"), "-t 0 1 16 17");
    let (cell, repeat) = with_repeat(&report);
    assert!(cell.samples.len() > USUAL && cell.value != repeat.value);
    let mut evidence = report.findings.iter().flat_map(|it| &it.evidence);
    assert!(evidence.any(|line| line.starts_with("Measured twice")));
}

#[test]
fn a_repeat_that_agrees_never_replaces_twice_as_many_samples() {
    let mut close_cases = 0;
    for seed in 0..20 {
        let machine = format!("gpus = 1\nnoise = 6\nseed = {seed}\nfault = [{NARROW}]");
        let unrepeated = measured(&machine, "-t 0 1 16 17 --no-follow-up");
        let first = &unrepeated.tests[0].cells[0].samples;
        let report = measured(&machine, "-t 0 1 16 17");
        let (cell, repeat) = with_repeat(&report);
        if first.len() >= 2 * repeat.samples.len() {
            assert_eq!(&cell.samples, first, "seed {seed}");
            close_cases += usize::from(first.len() < 3 * repeat.samples.len());
        }
    }
    assert!(close_cases > 0);
}

#[test]
fn a_repeat_that_differs_or_first_runs_alone_takes_the_cells_place() {
    let machine = format!("{BUSY}\nfault = [{NARROW}]");
    let ended = measured(&machine, "-t 0 1 16 17 --no-follow-up").elapsed_seconds;
    let slower = format!(
        "{BUSY}\nfault = [{NARROW}, {{ kind = 'slow', gpu = 0, share = 0.9, after_seconds = {} }}]",
        ended - 0.1
    );
    let beside_others = format!("noise = 10\nfault = [{NARROW}]");
    for (machine, tests) in [(slower, "-t 0 1 16 17"), (beside_others, "-t 0")] {
        let report = measured(&machine, tests);
        let (cell, repeat) = with_repeat(&report);
        assert_eq!(cell.samples, repeat.samples, "{machine}");
    }
}

#[test]
fn a_link_that_collapses_in_the_further_turns_is_not_healthy() {
    for onset in [0.8, 1.0, 1.2] {
        let fault = format!(
            "{{ kind = 'slow', gpu = 0, path = 'host', share = 0.3, after_seconds = {onset} }}"
        );
        for (flags, code) in [("", 1), ("--no-follow-up", 3)] {
            let report = measured(
                &format!("{BUSY}\nfault = [{fault}]"),
                &format!("-t 0 1 16 17 {flags}"),
            );
            assert_eq!(report.verdict.exit_code(), code, "{onset} {flags}");
            assert!(report.tests[0].cells[0].value < 20.0, "{onset} {flags}");
        }
    }
}

#[test]
fn scatter_alone_calls_for_no_repeat() {
    for seed in 0..20 {
        let report = measured(&format!("{BUSY}\nseed = {seed}"), "-t 0 1 16 17");
        assert!(report.experiments.is_empty(), "seed {seed}");
    }
}

#[test]
fn samples_that_one_dip_can_cover_never_stand_against_their_repeat() {
    for seed in [20, 35, 36] {
        let machine = format!(
            "gpus = 2\nnoise = 10\nseed = {seed}\nhost.sockets = 1\n\
            fault = [{{ kind = 'slow', gpu = 0, path = 'host', share = 0.79 }}]"
        );
        assert_eq!(
            measured(&machine, "check").verdict.exit_code(),
            0,
            "seed {seed}"
        );
    }
}
