//! The calls that make a GPU one rank of an NCCL communicator.

mod layout;
mod operation;

pub use layout::{Exchange, Layout, Piece, Traffic, Way};
pub use operation::{Member, Operation, Uneven};

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Each needs those before it, from `Load` to `Allocate`. After `Leave`, or after a `Run` that
/// failed or stalled, the GPU can `Join` again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CollectiveCall {
    /// [`CollectiveAnswer::Loaded`]. `library` is a file, or a folder that holds one.
    Load {
        library: Option<PathBuf>,
        /// Keeps NCCL's log off standard output.
        log_to_stderr: bool,
        timeout: Duration,
    },
    /// [`CollectiveAnswer::Id`] of a new communicator. Only its first rank needs this.
    NewId { timeout: Duration },
    /// Returns once all ranks have joined.
    Join {
        id: Vec<u8>,
        member: Member,
        options: Options,
        timeout: Duration,
    },
    /// An input buffer and an output buffer, of `bytes` each. They last as long as the process,
    /// and serve any later communicator that asks for no more.
    Allocate {
        bytes: u64,
        registration: Registration,
        timeout: Duration,
    },
    /// What this rank exchanges in an `alltoallv` that has no spread.
    SetTraffic(Traffic),
    /// Writes the input, and makes every other element of the output wrong.
    Fill { operation: Operation, seed: u64 },
    /// Makes the CUDA graph for the next `Run` that has graph launches. That can allocate, which
    /// may deadlock with a rank whose kernel waits for this one, so all finish it before any runs.
    Capture { operation: Operation, pace: Pace },
    /// [`CollectiveAnswer::Ran`]. All ranks must make the same call.
    Run { operation: Operation, pace: Pace },
    /// [`CollectiveAnswer::Wrong`].
    Verify { operation: Operation, seed: u64 },
    /// Ends the communicator.
    Leave { timeout: Duration },
}

/// For an NCCL that runs in a process of its own, and sends all traffic through the NICs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum IsolatedCall {
    /// `Load` starts the process. It ends with any error, and when the time is up.
    Forward {
        call: CollectiveCall,
        timeout: Duration,
    },
    /// [`Answer::Connection`](super::Answer::Connection) of the latest communicator.
    Connection,
    /// [`Answer::Seconds`](super::Answer::Seconds): the longest that one of the process's threads has
    /// waited for a CPU since the last such call. `Done` if the system does not tell.
    CpuWait,
    Stop,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CollectiveAnswer {
    Done,
    Loaded {
        version: u32,
        process: u32,
        /// Those by which NCCL's errors can name this rank's host.
        addresses: Vec<IpAddr>,
    },
    Id(Vec<u8>),
    Ran(Times),
    /// Elements of the output.
    Wrong(u64),
    /// An operation timed out and the communicator was aborted, yet this GPU still works.
    /// Every call answers the same until the GPU joins again.
    Stalled,
}

/// What a rank measured. Each time is for one operation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Times {
    /// By the host's clock.
    pub seconds: f64,
    /// Until all was queued. As in nccl-tests, it is not divided by the launches of a graph.
    pub queueing_seconds: f64,
    /// In each iteration, by CUDA events. Empty unless the pace asks for them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub iteration_seconds: Vec<f32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub choice: Option<Choice>,
}

/// How long a GPU may take to fill or to verify its buffers.
pub const LOCAL_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a rank waits for NCCL to abort.
pub const ABORT_TIMEOUT: Duration = Duration::from_secs(5);

impl CollectiveCall {
    /// The longest that the call should take.
    pub fn timeout(&self) -> Duration {
        match *self {
            Self::Load { timeout, .. }
            | Self::NewId { timeout }
            | Self::Join { timeout, .. }
            | Self::Allocate { timeout, .. }
            | Self::Leave { timeout } => timeout,
            Self::Capture { pace, .. } => pace.connect_timeout,
            Self::Run { operation, pace } => {
                let waits = pace.timeout * (1 + u32::from(pace.in_step));
                pace.connect_timeout + waits + ABORT_TIMEOUT + pace.drain_timeout(operation)
            }
            Self::SetTraffic(_) | Self::Fill { .. } | Self::Verify { .. } => LOCAL_TIMEOUT,
        }
    }
}

/// What holds for a communicator's whole life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// NCCL's `CTAPolicy`.
    pub cta_policy: Option<u8>,
    /// The most ranks with which one exchanges at a time. NCCL 2.30 and later tune for it.
    pub most_peers: Option<u16>,
    /// Operations run on CUDA's default stream.
    pub null_stream: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Registration {
    None,
    Local,
    Symmetric,
}

/// As NCCL names them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    pub algorithm: String,
    pub protocol: String,
}

/// How to repeat an operation. Each repeat moves on through the buffers, to defeat the caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pace {
    pub iterations: u32,
    /// Operations in each iteration, which NCCL gets as one group.
    pub aggregated: u32,
    pub blocking: Blocking,
    /// Above 0, the captured graph of the iterations is launched this often.
    pub graph_launches: u32,
    /// The ranks meet before the clock starts.
    pub in_step: bool,
    /// Find out what NCCL chooses, which costs a little time.
    pub watched: bool,
    /// Time each iteration too. Not in a graph.
    pub per_iteration: bool,
    /// How long NCCL may hold up the first operation, while it connects the ranks.
    pub connect_timeout: Duration,
    /// For the meeting, and for all iterations from the moment that the first is queued.
    pub timeout: Duration,
}

impl Pace {
    pub fn once(timeout: Duration) -> Self {
        Self {
            iterations: 1,
            aggregated: 1,
            blocking: Blocking::No,
            graph_launches: 0,
            in_step: false,
            watched: false,
            per_iteration: false,
            connect_timeout: Duration::ZERO,
            timeout,
        }
    }

    pub fn operations(&self) -> f64 {
        let factors = [self.iterations, self.aggregated, self.graph_launches.max(1)];
        factors.map(f64::from).iter().product()
    }

    /// How long a sound GPU may work on after an abort. Each queued kernel still starts, and spins
    /// for a while before it sees the abort. Local copies run to their end.
    pub fn drain_timeout(&self, operation: Operation) -> Duration {
        /// On an H100 that other processes shared, each took over 0.15 s.
        const KERNEL_SECONDS: f64 = 0.5;
        const SLOWEST_COPY_RATE: f64 = 50e9;
        const MOST_SECONDS: f64 = 600.0;
        let each = KERNEL_SECONDS + operation.piece_bytes() as f64 / SLOWEST_COPY_RATE;
        LOCAL_TIMEOUT + Duration::from_secs_f64((each * self.operations()).min(MOST_SECONDS))
    }
}

/// What follows each iteration. In the order of nccl-tests' `-z`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Blocking {
    No,
    WaitAndMeet,
    Wait,
    WaitAndMeetUntimed,
}
