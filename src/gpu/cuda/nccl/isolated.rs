//! NCCL in a child process, for the check of the network.
//!
//! NCCL reads its settings once for each process, and this check needs others than the user's
//! collectives do. A process can also be killed while NCCL waits for a peer that is dead.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use super::Nccl;
use super::log::UsersLog;
use crate::gpu::collective::{ABORT_TIMEOUT, CollectiveAnswer, CollectiveCall, IsolatedCall};
use crate::gpu::cuda::clock::poll;
use crate::gpu::cuda::driver::{driver, out};
use crate::gpu::{Answer, GpuError, unavailable};
use crate::host::{CpuWait, files::Dir};
use crate::report::ConnectionLog;

/// Tells a child which GPU it has.
const ORDINAL: &str = "LINKGAUGE_ISOLATED_GPU";

/// Starts each answer. They share a pipe with NCCL's log, so that the log is complete up to each.
const ANSWER: &str = "linkgauge answers ";

/// These leave NCCL only the NICs, even within a host or an NVLink rack.
const THROUGH_NICS: [(&str, &str); 4] = [
    ("NCCL_P2P_DISABLE", "1"),
    ("NCCL_SHM_DISABLE", "1"),
    ("NCCL_MNNVL_ENABLE", "0"),
    ("NCCL_NVLS_ENABLE", "0"),
];

type Reply = Result<CollectiveAnswer, GpuError>;

#[derive(Default)]
pub(in crate::gpu::cuda) struct Isolated {
    process: Option<Process>,
    log: ConnectionLog,
}

struct Process {
    child: Child,
    lines: Receiver<String>,
    users_log: UsersLog,
    cpu_wait: CpuWait,
}

impl Isolated {
    pub fn call(&mut self, ordinal: usize, call: &IsolatedCall) -> Result<Answer, GpuError> {
        let (call, timeout) = match call {
            IsolatedCall::Connection => return Ok(Answer::Connection(self.log.connection())),
            IsolatedCall::CpuWait => {
                let waited = self.process.as_mut().and_then(|it| it.cpu_wait.longest());
                return Ok(waited.map_or(Answer::Done, Answer::Seconds));
            }
            IsolatedCall::Stop => {
                self.process = None;
                return Ok(Answer::Done);
            }
            IsolatedCall::Forward { call, timeout } => (call, *timeout),
        };
        let mut process = match (self.process.take(), call) {
            (Some(process), _) => process,
            (None, CollectiveCall::Load { .. }) => Process::start(ordinal).map_err(|error| {
                unavailable(format!("cannot start a process for NCCL: {error}"))
            })?,
            (None, _) => return Err(ended()),
        };
        // After an error NCCL's state is unknown, so the process ends here.
        let answer = process.ask(call, timeout, &mut self.log)?;
        self.process = Some(process);
        Ok(Answer::Collective(answer))
    }
}

fn ended() -> GpuError {
    unavailable("NCCL's process has ended; NCCL_DEBUG=WARN may show why")
}

impl Process {
    fn start(ordinal: usize) -> std::io::Result<Self> {
        let settings = crate::host::describe().environment;
        let mut child = Command::new("/proc/self/exe")
            .env(ORDINAL, ordinal.to_string())
            .envs(THROUGH_NICS)
            .envs(UsersLog::settings_for_child(&settings))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (output, (sender, lines)) = (child.stdout.take(), channel());
        let process = Self {
            users_log: UsersLog::new(&settings, child.id()),
            cpu_wait: CpuWait::of(&Dir::root(), child.id()),
            child,
            lines,
        };
        std::thread::Builder::new().spawn(move || {
            let mut lines = BufReader::new(output?).split(b'\n');
            lines.try_for_each(|it| sender.send(String::from_utf8_lossy_owned(it.ok()?)).ok())
        })?;
        Ok(process)
    }

    fn ask(&mut self, call: &CollectiveCall, timeout: Duration, log: &mut ConnectionLog) -> Reply {
        let deadline = Instant::now() + timeout;
        let request = serde_json::to_string(call).map_err(|it| unavailable(it.to_string()))? + "\n";
        let input = self.child.stdin.as_mut().ok_or_else(ended)?;
        input.write_all(request.as_bytes()).map_err(|_| ended())?;
        loop {
            let wait = deadline.saturating_duration_since(Instant::now());
            let line = self.lines.recv_timeout(wait).map_err(|error| match error {
                RecvTimeoutError::Timeout => GpuError::overdue(timeout),
                RecvTimeoutError::Disconnected => ended(),
            })?;
            if let Some((_, answer)) = line.split_once(ANSWER) {
                return serde_json::from_str(answer).map_err(|_| ended())?;
            }
            log.read(&line);
            self.users_log.pass_on(&line);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        // Until it is gone, it would count as other work on the GPU.
        let _ = poll(ABORT_TIMEOUT, || Ok(self.child.try_wait().ok().flatten()));
    }
}

/// Does the work of a child, and never returns, if this process is one.
pub fn serve_if_isolated() {
    let Some(ordinal) = std::env::var(ORDINAL).ok().and_then(|it| it.parse().ok()) else {
        return;
    };
    let (sender, calls) = channel::<CollectiveCall>();
    let _ = std::thread::Builder::new().spawn(move || {
        let mut lines = std::io::stdin().lines();
        lines.try_for_each(|it| sender.send(serde_json::from_str(&it.ok()?).ok()?).ok());
        // The parent is gone, and NCCL may never let the other thread see that.
        exit()
    });
    let mut nccl = Nccl::default();
    for call in calls {
        let reply: Reply = driver().and_then(|driver| {
            // SAFETY: `out` gives a valid pointer.
            let device = out(|device| unsafe { driver.cuDeviceGet(device, ordinal) })?;
            nccl.call(driver, device, &call)
        });
        let line = format!(
            "{ANSWER}{}\n",
            serde_json::to_string(&reply).unwrap_or_default()
        );
        let _ = std::io::stdout().write_all(line.as_bytes());
    }
    exit()
}

fn exit() -> ! {
    // SAFETY: it takes no pointer. Exit handlers are skipped, since CUDA's would wait for the GPU.
    unsafe { libc::_exit(0) }
}
