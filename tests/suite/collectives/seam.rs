//! One rank, driven call by call. The same steps run on a simulated GPU and on a real one.

use std::time::Duration;

use linkgauge::catalog::collective::{Collective, Datatype, Reduction};
use linkgauge::gpu::collective::CollectiveCall::*;
use linkgauge::gpu::collective::{
    CollectiveAnswer, CollectiveCall, Member, Operation, Options, Pace, Registration, Traffic,
    Uneven,
};
use linkgauge::gpu::sim::Machine;
use linkgauge::gpu::{Answer, Call, Device};

const TIMEOUT: Duration = Duration::from_secs(30);

struct Rank(Box<dyn Device>);

impl Rank {
    fn joined(mut device: Box<dyn Device>) -> Self {
        device.call(&Call::Open { near_gpu: true }).unwrap();
        let (mut rank, timeout) = (Self(device), TIMEOUT);
        let library = std::env::var_os("LINKGAUGE_NCCL").map(Into::into);
        rank.call(Load {
            library,
            log_to_stderr: false,
            timeout,
        });
        rank.join();
        rank
    }

    fn call(&mut self, call: CollectiveCall) -> CollectiveAnswer {
        match self.0.call(&Call::Collective(call)).unwrap() {
            Answer::Collective(answer) => answer,
            other => panic!("{other:?}"),
        }
    }

    fn join(&mut self) {
        let (member, timeout) = (Member { rank: 0, ranks: 1 }, TIMEOUT);
        let CollectiveAnswer::Id(id) = self.call(NewId { timeout }) else {
            panic!("no id");
        };
        let (options, registration) = (Options::default(), Registration::Local);
        self.call(Join {
            id,
            member,
            options,
            timeout,
        });
        self.call(Allocate {
            bytes: 1 << 25,
            registration,
            timeout,
        });
    }

    /// Fills and verifies for one operation, and runs another in between.
    fn wrong(&mut self, operation: Operation, ran: Operation) -> CollectiveAnswer {
        let seed = fastrand::u64(..);
        self.call(Fill { operation, seed });
        self.call(Run {
            operation: ran,
            pace: Pace::once(TIMEOUT),
        });
        self.call(Verify { operation, seed })
    }
}

/// An operation that stops one element short leaves exactly that element wrong.
pub(super) fn assert_one_wrong_element_is_caught(device: Box<dyn Device>) {
    let mut rank = Rank::joined(device);
    for &datatype in Datatype::ALL.iter().filter(|it| !it.is_fp8()) {
        for &reduction in Reduction::ALL {
            let operation = Operation {
                datatype,
                reduction,
                // Like one less, a count at which NCCL's one-rank kernel reaches the last element.
                count: 3_000_035,
                ..Operation::new(Collective::AllReduce)
            };
            for missing in [0, 1] {
                let count = operation.count - missing;
                let found = rank.wrong(operation, Operation { count, ..operation });
                assert_eq!(found, CollectiveAnswer::Wrong(missing), "{operation:?}");
            }
        }
    }
}

pub(super) fn assert_a_rank_joins_again_after_an_abort(device: Box<dyn Device>) {
    let mut rank = Rank::joined(device);
    let operation = Operation::new(Collective::AllReduce).sized(1 << 25, 1);
    let pace = Pace {
        iterations: 1_000_000,
        ..Pace::once(Duration::from_millis(10))
    };
    assert_eq!(
        rank.call(Run { operation, pace }),
        CollectiveAnswer::Stalled
    );
    assert_eq!(rank.wrong(operation, operation), CollectiveAnswer::Stalled);
    rank.join();

    let (sends, receives) = (vec![(0, 4096)], vec![(0, 4096)]);
    rank.call(SetTraffic(Traffic { sends, receives }));
    let listed = Operation {
        uneven: Some(Uneven {
            spread: None,
            bytes: 4096,
        }),
        ..Operation::new(Collective::AllToAllV)
    };
    assert_eq!(rank.wrong(listed, listed), CollectiveAnswer::Wrong(0));
    let idle = Operation {
        count: 0,
        ..operation
    };
    std::assert_matches!(rank.wrong(listed, idle), CollectiveAnswer::Wrong(1..));
}

fn simulated() -> Box<dyn Device> {
    Machine::load("hgx-h100").unwrap().device(0, 0)
}

#[test]
fn one_wrong_element_is_caught() {
    assert_one_wrong_element_is_caught(simulated());
}

#[test]
fn a_rank_joins_again_after_an_abort() {
    assert_a_rank_joins_again_after_an_abort(simulated());
}
