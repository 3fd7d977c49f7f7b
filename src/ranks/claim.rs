//! Which of the GPUs that it sees each rank takes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::mpsc::channel;
use std::time::Duration;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde::{Deserialize, Serialize};

use super::worker::{pick, spawn};
use crate::gpu::{Call, Device, GpuError, cuda, unavailable};
use crate::report::Host;

pub type Devices = Vec<Box<dyn Device>>;

/// A GPU of the job.
pub struct Slot {
    pub device: Box<dyn Device>,
    /// The rank that drives it, in a job with several.
    pub rank: Option<usize>,
}

/// The GPUs that each rank, or a lone process, contributes.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub gpus_per_rank: usize,
    /// `None` is the local rank times `gpus_per_rank`.
    pub first_device: Option<usize>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Choice {
    Claimed(Claim),
    /// The GPU whose UUID ends in this.
    Named(String),
}

/// What came of a rank's choice.
#[derive(Serialize, Deserialize)]
pub struct Holding {
    /// Only its name, unless CUDA did not start there.
    host: Box<Host>,
    gpus: Result<Vec<Identity>, GpuError>,
}

/// Ranks may share a GPU only if NCCL takes them for different hosts.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Identity {
    uuid: String,
    nccl_host_id: Option<String>,
}

impl Holding {
    fn here(gpus: Result<Vec<Identity>, GpuError>) -> Self {
        Self {
            host: Box::new(Host {
                name: host_name(),
                ..Host::default()
            }),
            gpus,
        }
    }

    fn without_cuda(error: GpuError) -> Self {
        let found = cuda::inventory::without_cuda(error.message.lines().next().unwrap_or_default());
        let mut holding = Self::here(Err(error));
        if let Some(host) = found.hosts.into_iter().next() {
            *holding.host = host;
        }
        holding
    }
}

pub fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

/// The real GPUs that this process sees.
pub fn real_devices(stand_ins: Option<usize>) -> Result<Devices, GpuError> {
    let devices = cuda::devices(stand_ins)?.into_iter();
    Ok(devices.map(|device| Box::new(device) as _).collect())
}

/// `None` if `stop` is set, or the time runs out, while the driver is still starting. It can hang
/// there on a GPU that has left the bus.
pub fn real_devices_unless_stopped(
    stand_ins: Option<usize>,
    stop: &AtomicBool,
) -> Option<Result<Devices, GpuError>> {
    /// Waking eight GPUs that are not in persistence mode can take a minute.
    const LIMIT: Duration = Duration::from_secs(180);
    const GLANCE: Duration = Duration::from_millis(500);
    let (tell, news) = channel();
    if let Err(error) = spawn(move || drop(tell.send(real_devices(stand_ins)))) {
        return Some(Err(error));
    }
    let glances = 0..LIMIT.as_millis() / GLANCE.as_millis();
    (glances.take_while(|&glance| glance == 0 || !stop.load(SeqCst)))
        .find_map(|_| news.recv_timeout(GLANCE).ok())
}

impl Claim {
    pub fn select(self, visible: Devices, local_rank: usize) -> Result<Devices, GpuError> {
        let range = self.range(visible.len(), local_rank)?;
        Ok(visible
            .into_iter()
            .take(range.end)
            .skip(range.start)
            .collect())
    }

    /// The numbers wrap around, since a scheduler may show each rank only its own GPUs.
    fn range(self, visible: usize, local_rank: usize) -> Result<Range<usize>, GpuError> {
        let wanted = self.gpus_per_rank;
        let first =
            (self.first_device).unwrap_or(local_rank.saturating_mul(wanted) % visible.max(1));
        if first.saturating_add(wanted) > visible {
            return Err(unavailable(format!(
                "{wanted} GPUs are wanted from device {first} on, but {visible} are visible"
            )));
        }
        Ok(first..first + wanted)
    }
}

impl Choice {
    /// Gives up on a driver that has not started within `timeout`.
    pub(super) fn take_real(
        self,
        stand_ins: Option<usize>,
        local_rank: usize,
        timeout: Duration,
    ) -> (Holding, Devices) {
        let (tell, taken) = channel();
        let take = move || {
            let mut visible = match real_devices(stand_ins) {
                Ok(devices) => Vec::from_iter(devices.into_iter().map(Some)),
                Err(error) => return Ok((Holding::without_cuda(error), Vec::new())),
            };
            Ok(self.take(
                visible.len(),
                |gpu| visible.get_mut(gpu)?.take(),
                local_rank,
            ))
        };
        let hangs = |_| {
            let seconds = timeout.as_secs();
            unavailable(format!(
                "the driver did not start within {seconds} s; check `nvidia-smi` there"
            ))
        };
        spawn(move || drop(tell.send(take())))
            .and_then(|()| taken.recv_timeout(timeout).map_err(hangs)?)
            .unwrap_or_else(|error| (Holding::here(Err(error)), Vec::new()))
    }

    /// Chooses among `visible` GPUs, each of which `device` gives at most once.
    pub fn take(
        &self,
        visible: usize,
        device: impl FnMut(usize) -> Option<Box<dyn Device>>,
        local_rank: usize,
    ) -> (Holding, Devices) {
        let chosen = match self {
            Self::Claimed(claim) => {
                (claim.range(visible, local_rank)).map(|range| range.filter_map(device).collect())
            }
            Self::Named(name) => named((0..visible).filter_map(device), name),
        };
        let mut devices = Vec::new();
        let gpus = chosen.and_then(|chosen| {
            devices = chosen;
            devices.iter_mut().map(|it| identify(&mut **it)).collect()
        });
        (Holding::here(gpus), devices)
    }
}

fn named(visible: impl Iterator<Item = Box<dyn Device>>, name: &str) -> Result<Devices, GpuError> {
    let mut seen = String::new();
    for mut device in visible {
        let uuid = identify(&mut *device).map_or_default(|it| it.uuid);
        if uuid.to_lowercase().ends_with(&name.to_lowercase()) {
            return Ok(vec![device]);
        }
        seen += &format!("\n  {uuid}");
    }
    Err(unavailable(format!(
        "--pair: {name:?} is not the UUID of a GPU here. Rank 0 takes the first UUID and \
         rank 1 the second. This rank sees:{seen}"
    )))
}

fn identify(device: &mut dyn Device) -> Result<Identity, GpuError> {
    let identity = pick!([device.call(&Call::Describe)?], Description).find_map(|description| {
        Some(Identity {
            nccl_host_id: description.nccl_host_id().map(str::to_owned),
            uuid: description.gpu.uuid?,
        })
    });
    identity.ok_or_else(|| unavailable("a GPU has no UUID"))
}

/// A rank that got no GPU, its host, and the reason.
pub type Absent = (usize, Host, String);

/// Who takes part in a job.
#[derive(Default)]
pub struct Members {
    /// In the order of the ranks. Those of other processes have no slot here.
    pub slots: Vec<Slot>,
    /// The GPUs of each rank.
    pub(super) counts: Vec<usize>,
    pub absent: Vec<Absent>,
}

impl Members {
    pub fn of(slots: Vec<Slot>) -> Self {
        Self {
            slots,
            ..Self::default()
        }
    }
}

/// Fails if a rank has failed, or two have taken the same GPU. With `may_go_on`, a job on several
/// hosts goes on without such ranks.
pub fn slots_of_ranks(
    ranks: Vec<(Holding, Devices)>,
    may_go_on: bool,
) -> Result<Members, GpuError> {
    let failed = ranks.iter().filter(|it| it.0.gpus.is_err()).count();
    let hosts = BTreeSet::from_iter(ranks.iter().map(|it| &it.0.host.name)).len();
    let may_go_on = may_go_on && hosts > 1 && failed < ranks.len();
    let others = match failed {
        0 | 1 => String::new(),
        _ => format!(" (the first of {failed} that failed)"),
    };
    let (mut takers, mut members) = (BTreeMap::new(), Members::default());
    for (rank, (Holding { host, gpus }, devices)) in ranks.into_iter().enumerate() {
        let name = &host.name;
        let taken = gpus
            .iter()
            .flatten()
            .find_map(|gpu| Some((gpu, *takers.get(gpu)?)));
        let (reason, message) = match (&gpus, taken) {
            (Err(error), _) => (
                error.message.clone(),
                format!("rank {rank} on {name}{others}: {error}"),
            ),
            (_, Some((Identity { uuid, .. }, other))) => (
                "there are more ranks than GPUs".into(),
                format!(
                    "there are more ranks than GPUs on {name}: ranks {other} and {rank} would \
                     share {uuid}. Start at most one rank for each GPU, and check that \
                     CUDA_VISIBLE_DEVICES or the scheduler lets the ranks see them all"
                ),
            ),
            (Ok(gpus), None) => {
                takers.extend(gpus.iter().map(|gpu| (gpu.clone(), rank)));
                members.counts.push(gpus.len());
                (members.slots).extend(devices.into_iter().map(|device| Slot {
                    device,
                    rank: Some(rank),
                }));
                continue;
            }
        };
        if !may_go_on {
            return Err(unavailable(message));
        }
        members.counts.push(0);
        members.absent.push((rank, *host, reason));
    }
    Ok(members)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_on_several_hosts_may_go_on_without_the_ranks_that_have_no_gpu() {
        let ranks = |hosts: [&str; 4]| {
            let uuids = [None, Some("a"), Some("a"), Some("b")];
            let holding = |(host, uuid): (&str, Option<&str>)| {
                let gpus = uuid.map(|uuid| {
                    vec![Identity {
                        uuid: uuid.into(),
                        nccl_host_id: None,
                    }]
                });
                let mut holding = Holding::here(gpus.ok_or_else(|| unavailable("no driver")));
                holding.host.name = host.into();
                (holding, Vec::new())
            };
            Vec::from_iter(hosts.into_iter().zip(uuids).map(holding))
        };
        let members = slots_of_ranks(ranks(["x", "y", "y", "z"]), true).unwrap();
        assert_eq!(members.counts, [0, 1, 0, 1]);
        let absent = members.absent.iter().map(|it| (it.0, &it.1.name[..]));
        assert_eq!(Vec::from_iter(absent), [(0, "x"), (2, "y")]);
        assert!(slots_of_ranks(ranks(["x", "y", "y", "z"]), false).is_err());
        assert!(slots_of_ranks(ranks(["x"; 4]), true).is_err());
    }
}
