use std::assert_matches;

use super::*;
use crate::catalog::Engine::{Ce, Sm, Tma};
use crate::gpu::{Chain, ErrorKind, GATED_OPS_LIMIT};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Outcome<T>, cause: &str) {
    let error = outcome.unwrap_err();
    assert!(error.message.contains(cause), "{cause}: {error}");
}

#[test]
fn the_driver_refuses_misuse() {
    let local = queue(copy(Ce, OWN, SPARE));
    let shifted = Span { offset: 8, ..OWN };
    let record = queue(Op::Record { event: 0 });
    let flood = vec![record.clone(); GATED_OPS_LIMIT + 1];
    for (calls, cause) in [
        (vec![Call::Open { near_gpu: true }], "already open"),
        (
            vec![Call::Free(OWN.buffer), local.clone()],
            "unknown or freed",
        ),
        (
            vec![local.clone(), Call::Free(OWN.buffer)],
            "queued work uses it",
        ),
        (vec![allocate(0, 1, Reach::Process)], "already in use"),
        (vec![allocate(9, u64::MAX, Reach::Process)], "out of memory"),
        (vec![allocate(9, 1, Reach::Fabric)], "no NVLink fabric"),
        (vec![Call::Export(HOST.buffer)], "own device memory"),
        (vec![Call::ReadWithCpus(OWN)], "cannot reach"),
        (vec![queue(copy(Ce, shifted, SPARE))], "range"),
        (
            vec![queue(Op::Fill(shifted.prefix(16), PATTERN))],
            "misaligned",
        ),
        (
            vec![queue(copy(Ce, OWN, SPARE.prefix(16)))],
            "differ in length",
        ),
        (
            vec![queue(copy(Ce, shifted.prefix(16), OWN.prefix(16)))],
            "overlap",
        ),
        (vec![queue(copy(Tma, OWN, SPARE))], "sm_90"),
        (vec![Call::Poll { stream: 2 }], "stream is not reserved"),
        (
            vec![queue(Op::Record { event: 4 })],
            "event is not reserved",
        ),
        (vec![queue(Op::After { event: 0 })], "never recorded"),
        (
            vec![record, Call::Elapsed { from: 0, to: 0 }],
            "not happened",
        ),
        (vec![local, Call::TakeTally { stream: 0 }], "still has work"),
        (vec![OPEN_GATE], "no gate"),
        (vec![queue(GATE), queue(GATE)], "one gate"),
        (
            vec![queue(GATE), allocate(9, 1, Reach::Process)],
            "deadlock",
        ),
        (
            vec![
                queue(GATE),
                Call::Reserve {
                    streams: 3,
                    events: 0,
                },
            ],
            "deadlock",
        ),
        ([vec![queue(GATE)], flood].concat(), "too much is queued"),
    ] {
        assert_refused(Bench::new("pcie-4x", "").ask(0, &calls), cause);
    }
    let machine = Machine::load("gh200").unwrap();
    assert_refused(machine.device(0, 0).call(&Call::FreeMemory), "not open");
    assert_refused(machine.device(1, 0).call(&Call::Describe), "no such GPU");
}

#[test]
fn memory_is_shared_only_as_far_as_its_handle_and_the_wiring_reach() {
    let rest = "hosts = 3\noverride = [{ hosts = [2], nvlink.clique = 7 }]\n\
                fault = [{ kind = 'no-peer-access', gpu = 2 }]";
    let mut bench = Bench::new("gb200-nvl72", rest);
    bench.ask(0, &[allocate(9, SIZE, Reach::Host)]).unwrap();
    assert_refused(bench.import(1, 0, SPARE), "another process");
    assert_refused(bench.import(4, 0, span(9)), "another host");
    assert_refused(bench.import(2, 0, OWN), "no peer access");
    assert_refused(bench.import(8, 0, OWN), "no peer access");
    let imported = bench.import(4, 0, OWN).unwrap();
    assert_refused(bench.ask(0, &[Call::Free(OWN.buffer)]), "imports it");
    bench.ask(4, &[Call::Free(imported.buffer)]).unwrap();
    bench.ask(0, &[Call::Free(OWN.buffer)]).unwrap();
}

#[test]
fn without_nvswitch_a_gpu_has_eight_peers_at_a_time() {
    let mut bench = Bench::new("pcie-4x", "gpus = 10");
    let imports: Vec<Span> = (1..=7)
        .map(|peer| bench.import(0, peer, OWN).unwrap())
        .collect();
    bench.import(8, 0, OWN).unwrap();
    bench.import(1, 0, OWN).unwrap();
    assert_refused(bench.import(0, 9, OWN), "GPU 0 has too many peers");
    assert_refused(bench.import(9, 0, OWN), "GPU 0 has too many peers");
    bench.ask(0, &[Call::Free(imports[1].buffer)]).unwrap();
    bench.import(9, 0, OWN).unwrap();

    let mut switched = Bench::new("hgx-h100", "gpus = 10");
    assert!((1..10).all(|peer| switched.import(0, peer, OWN).is_ok()));
}

#[test]
fn only_the_gpu_that_linked_a_chain_can_use_it() {
    let mut bench = Bench::new("hgx-h100", "gpus = 2");
    let chain = |span| Chain { span, stride: 1 };
    let (own, imported) = (chain(OWN), chain(bench.import(1, 0, OWN).unwrap()));
    assert_eq!(
        bench
            .run(0, &[Op::LinkChain(own), Op::CheckChain(own)])
            .first,
        None
    );
    assert_eq!(bench.run(1, &[Op::CheckChain(imported)]).first, Some(0));
}

#[test]
fn multicast_needs_every_member_and_then_reaches_them_all() {
    let mut bench = Bench::new("hgx-h100", "gpus = 3");
    let (object, buffer) = (span(9), BufferId(9));
    let create = Call::CreateMulticast {
        buffer,
        bytes: SIZE,
        members: 3,
        reach: Reach::Host,
    };
    let bind = |memory: Span| {
        [Call::BindMulticast {
            buffer,
            memory: memory.buffer,
        }]
    };
    bench.ask(0, &[create]).unwrap();
    assert_refused(bench.ask(0, &bind(OWN)), "all GPUs have joined");
    let join = [Call::JoinMulticast {
        buffer,
        handle: bench.export(0, object),
    }];
    bench.ask(1, &join).unwrap();
    bench.ask(2, &join).unwrap();
    assert_refused(bench.ask(0, &bind(SPARE)), "shareable memory");
    let store = copy(Sm, SPARE, object);
    for gpu in 0..3 {
        assert_refused(bench.ask(0, &[queue(store)]), "not every GPU");
        bench.ask(gpu, &bind(OWN)).unwrap();
    }
    assert_refused(bench.ask(0, &[queue(copy(Ce, SPARE, object))]), "SM copy");
    assert_refused(bench.ask(1, &[Call::Free(OWN.buffer)]), "backs a multicast");

    let floats = |summands| FillPattern { seed: 1, summands };
    bench.run(0, &[Op::Fill(SPARE, floats(1)), store]);
    assert_eq!(bench.run(2, &[Op::Check(OWN, floats(1))]).count, 0);
    let reduce = [copy(Sm, object, SPARE), Op::Check(SPARE, floats(3))];
    assert_eq!(bench.run(1, &reduce).count, 0);
    bench.run(2, &[Op::Fill(OWN, PATTERN)]);
    assert_eq!(bench.run(1, &reduce).first, Some(0));
}

#[test]
fn a_check_finds_the_first_wrong_byte() {
    let mut bench = Bench::new(
        "hgx-h100",
        "fault = [{ kind = 'corrupt', gpu = 0, peer = 2, offset = 99 }]",
    );
    let [good, bad] = [1, 2].map(|owner| bench.import(0, owner, OWN).unwrap());
    let mut first_wrong = |source: Span, destination: Span| {
        let copy = copy(Ce, source, destination.prefix(source.bytes));
        bench
            .run(
                0,
                &[
                    Op::Fill(OWN, PATTERN),
                    copy,
                    Op::Check(destination, PATTERN),
                ],
            )
            .first
    };
    assert_eq!(first_wrong(OWN, good), None);
    assert_eq!(first_wrong(OWN, bad), Some(99));
    assert_eq!(first_wrong(OWN.prefix(SIZE - 5), HOST), Some(SIZE - 5));
    assert_eq!(
        first_wrong(
            Span {
                offset: 16,
                bytes: 64,
                ..OWN
            },
            SPARE
        ),
        Some(0)
    );
}

#[test]
fn a_gate_that_nobody_opens_times_out() {
    let mut bench = Bench::new("gh200", "");
    let gate = queue(Op::Gate {
        timeout: Duration::from_secs(2),
    });
    assert_eq!(
        bench.ask(0, &[gate, WAIT, OPEN_GATE]),
        Ok(Answer::Gate(None))
    );
    assert_eq!(bench.machine.clock().now().floor(), 2.0);
    let opened = bench.ask(0, &[queue(GATE), OPEN_GATE]);
    assert_matches!(opened, Ok(Answer::Gate(Some(_))));
}

#[test]
fn hung_and_lost_gpus_cost_one_wait_and_leave_the_others_alone() {
    let faults = "fault = [{ kind = 'hang', gpu = 0 }, { kind = 'hang', gpu = 1 }, \
                  { kind = 'lost', gpu = 2, after_seconds = 5 }]";
    let mut bench = Bench::new("pcie-4x", faults);
    let ops = [
        Op::Record { event: 0 },
        copy(Ce, HOST, OWN),
        Op::Record { event: 1 },
    ];
    for gpu in 0..4 {
        bench.ask(gpu, &ops.map(queue)).unwrap();
    }
    let mut failure = |gpu, call| bench.ask(gpu, &[call]).err().map(|error| error.kind);
    let hang = Some(ErrorKind::Hang);
    assert_eq!(
        [2, 0, 1, 3].map(|gpu| failure(gpu, WAIT)),
        [None, hang, hang, None]
    );
    assert_eq!(failure(2, Call::Sense), Some(ErrorKind::Lost));
    let elapsed = bench.ask(3, &[Call::Elapsed { from: 0, to: 1 }]);
    assert_matches!(elapsed, Ok(Answer::Seconds(0.02..0.021)));
    assert_eq!(bench.machine.clock().now().floor(), 10.0);
}

#[test]
fn one_chosen_call_fails_and_what_is_left_behind_is_listed() {
    let mut bench = Bench::new(
        "gh200",
        "fault = [{ kind = 'driver-error', gpu = 0, call = 7 }]",
    );
    let freed = [OWN, SPARE, HOST].map(|span| bench.ask(0, &[Call::Free(span.buffer)]).is_ok());
    assert_eq!((freed, bench.machine.calls(0)), ([true, false, true], 8));
    bench.ask(0, &[queue(GATE)]).unwrap();
    bench.devices.clear();
    assert_eq!(
        bench.machine.leaks(),
        ["GPU 0 did not free buffer 1", "GPU 0 left its gate shut"]
    );
}
