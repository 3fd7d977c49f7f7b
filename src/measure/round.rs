//! One pass through the gate: queue every lane's program, let all go, and read the times.

use std::collections::BTreeMap;
use std::time::Duration;

use super::lanes::Lane;
use super::schedule::Program;
use super::timeout;
use crate::gpu::{Call, Interval, Op};
use crate::ranks::{Orders, Workers, pick};

/// Far longer than queueing takes, and shorter than a display's watchdog.
const GATE_TIMEOUT: Duration = Duration::from_millis(1500);

/// Recorded as the gate opens. Every time on that GPU is counted from it.
const ORIGIN: usize = 0;

/// A lane's part in a round.
pub(super) struct Leg<'a> {
    pub lane: &'a Lane,
    pub program: Program,
    /// How long the program should take, if the lane's rate is known.
    pub expected_seconds: Option<f64>,
}

/// When things happened on a lane, in seconds after its GPU's gate opened.
#[derive(Clone, Debug)]
pub(super) struct Timeline {
    pub gpu: usize,
    /// When the gate opened, on a clock that the lanes of the round share.
    pub origin: Interval,
    pub began: f64,
    /// The start of the first lap, and the end of each.
    pub marks: Vec<f64>,
    pub ended: f64,
}

impl Timeline {
    /// Start and end of each lap.
    pub fn laps(&self) -> impl Iterator<Item = (f64, f64)> {
        self.marks
            .iter()
            .copied()
            .zip(self.marks.iter().copied().skip(1))
    }

    /// Whether this lane was certainly at work all through a lap of `other`.
    pub fn covers(&self, other: &Self, (start, end): (f64, f64)) -> bool {
        if self.gpu == other.gpu {
            return self.began <= start && end <= self.ended;
        }
        self.origin.latest + self.began <= other.origin.earliest + start
            && other.origin.latest + end <= self.origin.earliest + self.ended
    }
}

/// Runs the legs together, and gives each its timeline. A leg has none if its GPU failed or its
/// gate timed out. `one_host` says whether all GPUs share a clock.
pub(super) fn run(workers: &mut Workers, legs: &[Leg], one_host: bool) -> Vec<Option<Timeline>> {
    let mut by_gpu = BTreeMap::<usize, Vec<&Leg>>::new();
    for leg in legs {
        by_gpu.entry(leg.lane.gpu).or_default().push(leg);
    }
    let for_each_gpu = |calls: fn(&[&Leg]) -> Vec<Call>| -> Orders {
        by_gpu
            .iter()
            .map(|(&gpu, legs)| (gpu, calls(legs)))
            .collect()
    };
    workers.call(for_each_gpu(queueing));
    let earliest = workers.clock().now();
    let gates = workers.call_each(
        by_gpu.keys().copied(),
        &[Call::OpenGate {
            timeout: timeout(0),
        }],
    );
    let latest = workers.clock().now();
    let mut times: BTreeMap<_, _> = (workers.call(for_each_gpu(collection)).into_iter())
        .map(|(gpu, answers)| (gpu, pick!(answers, Seconds)))
        .collect();

    let timeline = |leg: &Leg| {
        let gpu = leg.lane.gpu;
        let times = times.get_mut(&gpu)?;
        let opened = (*pick!(gates.get(&gpu)?, Gate).next()?)?;
        Some(Timeline {
            gpu,
            origin: if one_host {
                opened
            } else {
                Interval { earliest, latest }
            },
            began: times.next()?,
            marks: times.take(leg.program.laps + 1).collect(),
            ended: times.next()?,
        })
    };
    legs.iter().map(timeline).collect()
}

/// The origin, then for each leg its beginning, its marks and its end.
fn event_count(legs: &[&Leg]) -> usize {
    1 + legs.iter().map(|leg| leg.program.laps + 3).sum::<usize>()
}

fn queueing(legs: &[&Leg]) -> Vec<Call> {
    // An event usually follows one operation.
    let mut calls = Vec::with_capacity(2 * event_count(legs) + 2);
    calls.extend([
        Call::Reserve {
            streams: legs.len(),
            events: event_count(legs),
        },
        Call::Queue {
            stream: 0,
            op: Op::Gate {
                timeout: GATE_TIMEOUT,
            },
        },
        Call::Queue {
            stream: 0,
            op: Op::Record { event: ORIGIN },
        },
    ]);
    let mut event = ORIGIN;
    for &&Leg { lane, program, .. } in legs {
        let queue = |op| Call::Queue {
            stream: lane.stream,
            op,
        };
        calls.extend((lane.stream > 0).then(|| queue(Op::After { event: ORIGIN })));
        let laps = std::iter::repeat_n(program.copies_per_lap as f64, program.laps);
        for copies in [0.0, program.lead]
            .into_iter()
            .chain(laps)
            .chain([program.tail])
        {
            event += 1;
            calls.extend(lane.ops(copies).chain([Op::Record { event }]).map(queue));
        }
    }
    calls.push(Call::AwaitGate {
        timeout: timeout(0),
    });
    calls
}

fn collection(legs: &[&Leg]) -> Vec<Call> {
    /// Another process on the GPU slows us down, but not this much.
    const SLOWDOWN: f64 = 20.0;
    let wait = |leg: &&Leg| match leg.expected_seconds {
        Some(seconds) => {
            timeout(0) + Duration::try_from_secs_f64(seconds * SLOWDOWN).unwrap_or_default()
        }
        None => timeout((leg.program.copies() * leg.lane.bytes as f64) as u64),
    };
    let timeout = legs.iter().map(wait).max().unwrap_or_default();
    let times = (1..event_count(legs)).map(|to| Call::Elapsed { from: ORIGIN, to });
    [Call::Wait { timeout }].into_iter().chain(times).collect()
}
