//! A slow host link, against a host that is busy or weak.

use linkgauge::report::{ComponentKind, Confidence};

use super::*;

const ONE_GPU: &str = "gpus = 1\nhost.sockets = 1\n";

#[test]
fn a_cached_copy_proves_the_link_of_a_host_with_slow_memory() {
    for machine in [
        ONE_GPU,
        "gpus = 4\n",
        "gpus = 1\nhost.virtual_machine = true\n",
    ] {
        for arguments in ["check", "-t 0", "-t 0 1 2 16 8"] {
            let report = h100(&format!("{machine}host.memory_rate = 30"), arguments);
            let limit = finding(&report, "slow-host-memory");
            assert_eq!(limit.confidence, Confidence::Confirmed);
            assert_eq!(limit.components[0].kind, ComponentKind::HostMemory);
            assert_eq!(troubles(&report).len(), 1, "{:#?}", report.findings);
            assert_ne!(report.verdict.exit_code(), 1);
        }
    }
}

#[test]
fn a_lone_link_is_at_fault_only_once_the_memory_is_cleared() {
    let slow = fault("slow", 0, "path = 'host'");
    let lone = |host: &str, flags: &str| {
        h100(
            &format!("{ONE_GPU}{host}\n{slow}"),
            &format!("check {flags}"),
        )
    };
    assert_finds(
        &lone("", ""),
        Verdict::Degraded,
        &[("slow-host-link", &[0])],
    );
    for unsure in [
        lone("", "--no-follow-up"),
        lone("host.other_runnable_threads = 16", ""),
    ] {
        assert_finds(&unsure, Verdict::Inconclusive, &[("link-unknown", &[0])]);
        assert!(unsure.findings[0].alternatives);
    }
}

#[test]
fn a_sibling_on_the_same_memory_convicts_a_link_that_is_slow_one_way() {
    let slow = fault("slow", 2, "path = 'to-device'");
    for host in [
        "",
        "host.other_runnable_threads = 16\n",
        "host.virtual_machine = true\n",
    ] {
        let report = h100(&format!("{host}{slow}"), "check");
        assert_finds(&report, Verdict::Degraded, &[("slow-host-link", &[2])]);
    }
}

#[test]
fn a_link_that_fails_just_before_all_gpus_copy_is_not_called_normal() {
    let before = h100("", "-t 0").elapsed_seconds;
    let keys = format!("path = 'host'\nshare = 0.3\nafter_seconds = {before}");
    let report = h100(&fault("slow", 5, &keys), "-t 0 39 40 41 10");
    assert_eq!(report.tests[0].cells[5].health, Some(Health::Healthy));
    assert_finds(&report, Verdict::Degraded, &[("slow-host-link", &[5])]);
    assert!(
        report
            .findings
            .iter()
            .all(|it| !it.gpus.contains(&5) || it.severity == Severity::Fault)
    );
}

#[test]
fn remote_memory_does_not_excuse_a_link_that_barely_works() {
    let faults = fault("remote-numa", 0, "") + &fault("slow", 0, "path = 'host'\nshare = 0.05");
    let expected: [(_, &[_]); 2] = [("slow-host-link", &[0]), ("remote-numa", &[0])];
    assert_finds(&h100(&faults, "check"), Verdict::Degraded, &expected);
}

#[test]
fn one_socket_of_a_vm_that_hides_its_nodes_is_no_fault() {
    let far = String::from_iter((4..8).map(|gpu| fault("remote-numa", gpu, "")));
    let report = h100(&format!("host.virtual_machine = true\n{far}"), "check");
    assert_eq!(report.verdict, Verdict::Inconclusive);
}

#[test]
fn the_tests_of_all_gpus_name_the_same_slow_link_as_the_others() {
    let slow = |gpu| fault("slow", gpu, "path = 'host'\nshare = 0.3");
    for tests in ["-t 0", "-t 8", "-t 10", "-t 24", "-t 65"] {
        let lone = h100(&format!("{ONE_GPU}{}", slow(0)), tests);
        assert_finds(&lone, Verdict::Degraded, &[("slow-host-link", &[0])]);
        let both = h100(&format!("gpus = 2\n{}{}", slow(0), slow(1)), tests);
        assert_finds(&both, Verdict::Degraded, &[("slow-host-link", &[0, 1])]);
    }
}

#[test]
fn the_tests_of_all_gpus_blame_no_link_for_slow_memory() {
    for machine in [ONE_GPU, "gpus = 4\n"] {
        for tests in ["-t 8", "-t 10 26", "-t 9 66"] {
            let report = h100(&format!("{machine}host.memory_rate = 30"), tests);
            assert_ne!(report.verdict.exit_code(), 1, "{:#?}", report.findings);
        }
    }
}

#[test]
fn a_link_near_its_limit_gets_no_advice_to_use_the_size_that_it_had() {
    let slow = fault("slow", 0, "path = 'to-device'\nshare = 0.75");
    for seed in 0..30 {
        let report = h100(
            &format!("gpus = 1\nnoise = 10\nseed = {seed}\n{slow}"),
            "-t 0",
        );
        assert_eq!(report.verdict.exit_code(), 0, "{:#?}", report.findings);
    }
}

#[test]
fn memory_that_is_far_slower_than_the_link_is_no_fault_of_the_link() {
    let exit_code = |machine: &str| run_on(&format!("base = 'gh200'\n{machine}"), "check").code;
    let busy = "host.other_runnable_threads = 16\nhost.memory_rate = 60\n";
    assert_ne!(exit_code(busy), 1);
    let slow = fault("slow", 0, "path = 'host'\nshare = 0.05");
    assert_eq!(exit_code(&format!("{busy}{slow}")), 1);
}

#[test]
fn a_collapsed_c2c_link_is_blamed_only_once_the_memory_is_cleared() {
    let tray = "base = 'gb200-nvl72'\nhosts = 1\n";
    let slow_memory = format!("{tray}host.memory_rate = 20");
    let slow_link = format!("{tray}{}", fault("slow", 0, "path = 'host'\nshare = 0.1"));
    // The first spends its time for experiments before the CPUs read the memory.
    for arguments in ["-t 9 11", "-t 0 --no-follow-up"] {
        assert_eq!(run_on(&slow_memory, arguments).code, 3, "{arguments}");
        assert_eq!(run_on(&slow_link, arguments).code, 1, "{arguments}");
    }
}

#[test]
fn only_an_engine_that_is_far_ahead_clears_the_memory() {
    let exit_code = |keys: String| {
        let slow = fault("slow", 0, &format!("path = 'to-host'\n{keys}"));
        let machine = format!("base = 'gh200'\nhost.other_runnable_threads = 16\n{slow}");
        run_on(&machine, "-t 1 17").code
    };
    // Here a healthy kernel is a fifth ahead.
    let both = [0.77, 0.75, 0.73].map(|share| exit_code(format!("share = {share}")));
    assert_eq!(both, [0, 3, 3]);
    assert_eq!(exit_code("engine = 'ce'\nshare = 0.6".into()), 1);
}

#[test]
fn a_busy_host_does_not_excuse_a_link_that_is_far_slower_one_way() {
    for (gpus, arguments) in [
        (ONE_GPU, "check"),
        (ONE_GPU, "-t 0"),
        (ONE_GPU, "-t 10"),
        (ONE_GPU, "-t 16"),
        (ONE_GPU, "sweep -t 0 --from 16M --to 512M"),
        ("gpus = 2\n", "-t 10"),
    ] {
        let exit_code = |share: f64| {
            let slow = fault("slow", 0, &format!("path = 'to-device'\nshare = {share}"));
            let machine = format!("{gpus}host.other_runnable_threads = 16\n{slow}");
            h100(&machine, arguments).verdict.exit_code()
        };
        // Busy memory leaves real copies to the GPU as far behind as the last.
        assert_eq!([0.1, 0.3, 0.72].map(exit_code), [1, 3, 0], "{arguments}");
    }
}

#[test]
fn slow_reads_by_the_cpus_excuse_no_collapsed_pcie_link() {
    let slow = fault("slow", 0, "path = 'host'\nshare = 0.13");
    let report = h100(&format!("{ONE_GPU}host.memory_rate = 10\n{slow}"), "check");
    assert_finds(&report, Verdict::Degraded, &[("slow-host-link", &[0])]);
}

#[test]
fn a_crowd_of_one_gets_the_findings_of_a_copy_alone() {
    for (slow, tests) in [
        ("engine = 'sm'\nshare = 0.47", ["-t 16", "-t 26", "-t 68"]),
        ("share = 0.72", ["-t 0", "-t 10", "-t 66"]),
    ] {
        let slow = fault("slow", 0, &format!("path = 'to-device'\n{slow}"));
        for arguments in tests {
            let report = h100(&format!("{ONE_GPU}{slow}"), arguments);
            assert_finds(&report, Verdict::Healthy, &[("asymmetry", &[0])]);
        }
    }
}
