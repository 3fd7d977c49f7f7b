use super::*;

#[test]
fn v0_11_is_read_with_its_doubled_local_copy_and_its_defaults() {
    let report = one(V11);
    let (host, local) = (
        test(&report, "host_to_device_memcpy_ce"),
        test(&report, "local_copy"),
    );
    assert_eq!(values(host), [55.11, 55.02, 54.93, 55.24]);
    assert_eq!(values(local), [1501.25, 1499.0, 1502.1, 1500.3]);
    let sizes = [host, local, test(&report, "latency_sm")].map(|test| test.cells[0].size);
    assert_eq!(sizes, [512 * MIB, 4 * GIB, 2 * MIB].map(Some));
    assert_eq!(test(&report, "counted").status, Status::Waived);
    let (host, gpu) = (&report.inventory.hosts[0], &report.inventory.gpus[3]);
    assert_eq!((&host.name[..], host.cuda_version), ("node01", Some(12080)));
    assert_eq!(host.driver_version.as_deref(), Some("570.86.15"));
    assert_eq!(
        (&gpu.name[..], gpu.pci_address.as_deref()),
        ("NVIDIA H100 80GB HBM3", Some("0000:8a:00.0"))
    );
}

#[test]
fn a_real_run_of_v1_0_is_read_whole() {
    let report = one(include_str!("../../../tests/fixtures/nvbandwidth-v1.0.txt"));
    let passed = report.tests.iter().filter(|it| it.status == Status::Passed);
    assert_eq!(passed.count(), 22);
    assert!(!has_note(&report, "fewer tests"));
    let cell = |name| &test(&report, name).cells[0];
    let [copy, read] = ["device_local_copy_tma", "device_local_read_sm"].map(cell);
    assert_eq!((copy.value, copy.size), (2133.415, Some(4 * GIB)));
    assert_eq!((read.value, read.size), (4619.16, Some(4 * GIB)));
}

/// A test's lines on one GPU.
fn printed(name: &str, title: &str, value: &str) -> String {
    format!("Running {name}.\nmemcpy {title} bandwidth (GB/s)\n0\n0 {value}\nSUM {name} {value}\n")
}

fn run_of(version: &str, arguments: &str, output: &str) -> String {
    format!("$ ./nvbandwidth {arguments}\nnvbandwidth Version: {version}\n{output}")
}

#[test]
fn from_v1_0_every_local_test_takes_4_gib() {
    let output = printed("device_local_copy_sm", "SM local GPU(column)", "3000.00")
        + &printed(
            "device_local_write_sm",
            "SM local GPU(column) write-only",
            "3200.00",
        );
    for (version, size) in [("v0.11.0", 512 * MIB), ("v1.0.0", 4 * GIB)] {
        let report = one(&run_of(version, "-p device_local", &output));
        let cells = report.tests.iter().map(|test| &test.cells[0]);
        assert_eq!(
            Vec::from_iter(cells.map(|cell| (cell.value, cell.size))),
            [(1500.0, Some(size)), (3200.0, Some(size))]
        );
    }
}

#[test]
fn a_test_that_only_a_later_version_has_is_noted_and_not_taken_as_missing() {
    let (old, new) = ("host_to_device_memcpy_ce", "host_to_device_memcpy_tma");
    let text = printed(old, "CE CPU(row) -> GPU(column)", "55.00")
        + &printed(new, "TMA CPU(row) -> GPU(column)", "51.00");
    let perf = format!(
        "&&&& PERF nvbandwidth/{old}/GPU0/GPU0 55 +GB/s\n\
         &&&& PERF nvbandwidth/{new}/GPU0/GPU0 51 +GB/s\n&&&& nvbandwidth test PASSED\n"
    );
    for output in [text, perf] {
        for (arguments, is_cut) in [
            ("-t 0 34", false),
            ("-t 0 host_to_device_memcpy_tma", false),
            ("-t 0 34 1", true),
            ("-t 0 host_to_device_memcpy_tma 1", true),
        ] {
            let report = one(&run_of("v1.0.0", arguments, &output));
            assert_eq!(values(test(&report, old)), [55.0]);
            assert!(has_note(&report, &format!("{new} is not a known test")));
            assert_eq!(has_note(&report, "fewer tests"), is_cut, "{arguments}");
        }
    }
}

#[test]
fn an_unknown_test_is_missing_until_it_has_a_result_or_is_waived() {
    let (old, new) = ("host_to_device_memcpy_ce", "host_to_device_memcpy_tma");
    let first = printed(old, "CE CPU(row) -> GPU(column)", "55.00");
    for arguments in ["-t 0 34", "-t 0 host_to_device_memcpy_tma"] {
        for (end, is_cut) in [
            (format!("Running {new}.\n"), true),
            (format!("Waived {new}: TMA needs Hopper\n"), false),
        ] {
            let report = one(&run_of("v1.0.0", arguments, &format!("{first}{end}")));
            assert_eq!(
                has_note(&report, "fewer tests"),
                is_cut,
                "{arguments}: {end}"
            );
        }
    }
}

#[test]
fn an_index_that_versions_number_differently_names_no_bare_matrix() {
    let output =
        format!("{HOST_MATRIX}SUM host_to_device_memcpy_ce 49.25\n0 1\n0 3000.00 3001.00\n");
    let names = |version| {
        let tests = one(&run_of(version, "-t 0 40", &output)).tests;
        Vec::from_iter(tests.into_iter().skip(1).map(|test| test.name))
    };
    assert_eq!(names("v0.11.0"), ["device_local_read_sm"]);
    assert_eq!(names("v1.0.0"), [""; 0]);
}

#[test]
fn three_matrices_are_one_cell_whose_flows_keep_their_direction() {
    let report = one(V11);
    let reads = test(&report, "bidirectional_memcpy_read_ce");
    assert_eq!((reads.cells.len(), at(reads, 0, 1).value), (12, 744.75));
    for mirrored in [at(reads, 0, 1), at(reads, 1, 0)] {
        assert_eq!(
            (rate_from(1, mirrored), rate_from(0, mirrored)),
            (370.25, 374.5)
        );
    }
    let multinode = one(MULTINODE);
    assert_eq!(
        rate_from(1, at(test(&multinode, "memcpy_write_ce"), 0, 1)),
        770.25
    );
    for (version, writer) in [("v0.8", 1), ("v0.10.0", 0)] {
        let report = one(&MULTINODE
            .replace("multinode_device", "device")
            .replace("v0.8", version));
        assert_eq!(
            rate_from(writer, at(test(&report, "memcpy_write_ce"), 0, 1)),
            770.25
        );
    }
}

#[test]
fn ranks_keep_their_hosts_and_bisect_rows_go_to_the_writer() {
    let report = one(MULTINODE);
    assert_eq!(report.inventory.gpu_in_words(3), "GPU 3 (node05 device 1)");
    assert_eq!(
        values(test(&report, "bisect_write_ce")),
        [773.0, 774.0, 771.0, 772.0]
    );
    assert!(has_note(&report, "size is unknown") && !report.interrupted);
}

#[test]
fn v0_5_counts_one_direction_by_copy_engine_and_both_by_kernel() {
    let report = one(&format!("$ ./nvbandwidth -j\n{V5_JSON}"));
    assert_eq!(values(test(&report, "read_ce")), [512.75, 512.75]);
    assert_eq!(values(test(&report, "read_sm")), [430.5, 431.0]);
    assert_eq!(report.tests[0].cells[0].size, Some(64 * MIB));
}

#[test]
fn results_that_would_mislead_count_as_not_measured() {
    let on_one_gpu = V5_JSON.replace(
        "device_to_device_bidirectional_memcpy_read_ce",
        "multinode_device_to_device_memcpy_read_ce",
    );
    let no_version = "memcpy CE local GPU(column) bandwidth (GB/s)\n0\n0 3000.00\n";
    for (log, name) in [(&on_one_gpu[..], "read_ce"), (no_version, "local_copy")] {
        let report = one(log);
        assert_eq!(
            test(&report, name).failures[0].kind,
            FailureKind::Unmeasured
        );
    }
    for (variation, value) in [("0.00", 3000.0), ("0.000100", 1500.0)] {
        let report = one(&format!(
            "{no_version}COEFFICIENT_OF_VARIATION device_local_copy {variation}\n"
        ));
        assert_eq!(values(&report.tests[0]), [value]);
    }
}

#[test]
fn runs_at_several_sizes_form_a_sweep_and_repeats_keep_the_worst() {
    let report = one(SIZES);
    let points: Vec<_> = report.tests[0]
        .cells
        .iter()
        .map(|cell| (cell.size.unwrap() / MIB, cell.value))
        .collect();
    assert_eq!(
        points,
        [(256, 24.9), (2048, 24.85), (8192, 19.1), (16384, 17.4)]
    );
    assert_eq!(report.command, Command::Sweep);
    let repeated = one(&[SIZES, &SIZES.replace("24.90", "12.00"), SIZES].concat());
    let cell = &repeated.tests[0].cells[0];
    assert_eq!(
        (cell.value, &cell.samples[..]),
        (12.0, &[24.9, 12.0, 24.9][..])
    );
}

#[test]
fn a_fragment_is_named_by_its_sum_its_command_or_with_a_note() {
    let summed = one(&format!("{HOST_MATRIX}SUM host_to_all_memcpy_ce 49.25\n"));
    let commanded = one(&format!("$ nvbandwidth -t 1 10\n{HOST_MATRIX}"));
    assert_eq!(
        [&summed.tests[0].name, &commanded.tests[0].name],
        ["host_to_all_memcpy_ce"; 2]
    );
    let bare = one(HOST_MATRIX);
    assert!(
        has_note(&bare, "taken to be host_to_device_memcpy_ce") && bare.inventory.gpus.len() == 2
    );
}

#[test]
fn a_log_cut_anywhere_gives_no_smaller_matrix_and_no_other_result() {
    for log in [V11, MULTINODE] {
        let whole = one(log);
        for end in 0..log.len() {
            for report in parse("log", &log.as_bytes()[..end]).unwrap_or_default() {
                for cut in report.tests.iter().filter(|test| !test.cells.is_empty()) {
                    let full = whole
                        .tests
                        .iter()
                        .find(|test| test.name == cut.name)
                        .unwrap();
                    assert_eq!((cut.rows, cut.columns), (full.rows, full.columns));
                    assert!(
                        cut.cells.iter().all(|cell| full.cells.contains(cell)),
                        "{end}"
                    );
                    assert!(
                        cut.cells.len() == full.cells.len() || report.interrupted,
                        "{end}"
                    );
                }
            }
        }
    }
    let narrowed = one(&format!(
        "{HOST_MATRIX}SUM host_to_device_memcpy_ce 98.50\n"
    ));
    assert!(narrowed.interrupted && has_note(&narrowed, "columns are missing"));
}

#[test]
fn an_error_fails_the_test_that_was_running_and_is_explained() {
    let running = format!("{MULTINODE}Running multinode_device_to_device_memcpy_read_sm.\n");
    for (error, kind, meaning, gpus) in [
        (
            "ASSERT in expression h_errorFlag == 0 on node05, rank = 2 in f()",
            FailureKind::WrongData,
            "wrong data",
            &[2][..],
        ),
        (
            "[CUDA_ERROR_OUT_OF_MEMORY] out of memory in expression cuMemAlloc()",
            FailureKind::Unmeasured,
            "Memory ran out",
            &[],
        ),
        (
            "NVML_ERROR: [GPU is lost] in expression f()",
            FailureKind::Lost,
            "off the bus",
            &[],
        ),
        (
            "Segmentation fault (core dumped)",
            FailureKind::Error,
            "crashed",
            &[],
        ),
    ] {
        let report = one(&format!(
            "{running}{error}\nMPI_ABORT was invoked on rank 2\n"
        ));
        let [failure] = &test(&report, "read_sm").failures[..] else {
            panic!("{report:?}")
        };
        assert_eq!(
            (failure.kind, &failure.gpus[..], report.tests.len()),
            (kind, gpus, 3)
        );
        assert!(failure.message.contains(meaning), "{}", failure.message);
    }
    let json = V5_JSON.replace("Waived", "Running").replace(
        "\"git_version\"",
        "\"error\":\"[CUDA_ERROR_SYSTEM_NOT_READY]\",\"git_version\"",
    );
    assert!(
        test(&one(&json), "all_to_one_write_ce").failures[0]
            .message
            .contains("fabric manager")
    );
}
