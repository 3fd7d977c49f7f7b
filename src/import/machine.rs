//! What a log says about the machine on which it was made.

use std::collections::{BTreeMap, HashMap};

use super::MAX_GPUS;
use super::lines::{excerpt, is_host};
use crate::report::words::{or_blank, short_name};
use crate::report::{Connection, Gpu, Host, Inventory, Nic, NicKind, PortState};

/// Runs that agree in all of this belong in one report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Machine {
    /// The launcher's prefix on the run's lines.
    pub label: String,
    /// The version of the program.
    pub version: Option<String>,
    /// What the program was built from. linkgauge names itself there when it acts as nvbandwidth.
    pub build: String,
    /// The host of devices that name none.
    pub host: String,
    pub driver: Option<String>,
    pub cuda: Option<u32>,
    pub mpi: Option<String>,
    pub environment: BTreeMap<String, String>,
    pub devices: BTreeMap<usize, Device>,
    /// Which GPUs share a host is a guess.
    pub assumed_hosts: bool,
    /// The program uses only some of a host's GPUs.
    pub partial: bool,
    /// By the host's name, which is empty where the log does not give it.
    pub networks: BTreeMap<String, HostNetwork>,
}

/// What NCCL logged of one host's network.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct HostNetwork {
    pub connection: Connection,
    /// The active RDMA ports, and whether each is RoCE.
    pub ports: Vec<(String, bool)>,
}

impl HostNetwork {
    fn describe(&self, host: &mut Host) {
        let nic = |(name, is_roce): &(String, bool)| Nic {
            name: excerpt(name),
            kind: if *is_roce {
                NicKind::Roce
            } else {
                NicKind::Infiniband
            },
            state: Some(PortState::Active),
            ..Nic::default()
        };
        host.connection = Some(self.connection.clone());
        host.nics = Some(Vec::from_iter(self.ports.iter().map(nic))).filter(|it| !it.is_empty());
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Device {
    pub name: String,
    pub host: String,
    pub ranked: bool,
    pub ordinal: usize,
    pub pci_address: Option<String>,
}

impl Machine {
    pub fn add(&mut self, index: usize, device: Device) {
        if index < MAX_GPUS {
            self.devices.insert(index, device);
        }
    }

    /// Keeps a `NAME=value` that bears on the results.
    pub fn set(&mut self, assignment: &str) {
        if self.environment.len() < 256 {
            self.environment.extend(setting(assignment));
        }
    }

    pub fn listed(&self) -> usize {
        self.devices
            .last_key_value()
            .map_or(0, |(last, _)| last + 1)
    }

    pub fn has_ranks(&self) -> bool {
        self.devices
            .values()
            .next()
            .is_some_and(|device| device.ranked)
    }

    /// linkgauge marks its output in these programs' formats as `simulated` or `stand-in`.
    pub fn is_called(&self, word: &str) -> bool {
        let mut names = self.devices.values().map(|device| &device.name);
        self.build.contains(word) || names.any(|name| name.to_ascii_lowercase().contains(word))
    }

    /// Whether the run's header is missing.
    pub fn is_fragment(&self) -> bool {
        self.devices.is_empty()
            && self.networks.is_empty()
            && self.driver.is_none()
            && self.version.is_none()
    }

    /// Whether the run can be told from those of other machines.
    pub fn is_identified(&self) -> bool {
        !self.devices.is_empty() || is_host(&self.label)
    }

    /// An inventory of `gpus` GPUs, of which those that the log does not list have no name.
    pub fn inventory(&self, gpus: usize) -> Inventory {
        let mut inventory = Inventory {
            absent_ranks: Vec::new(),
            hosts: Vec::with_capacity(1),
            gpus: Vec::with_capacity(gpus),
            mpi_version: self.mpi.clone(),
            assumed_hosts: self.assumed_hosts,
            partial: self.partial,
            usual_nics: None,
        };
        let mut host_numbers = HashMap::new();
        let mut host = 0;
        let mut number_of = |name: &str| {
            *host_numbers.entry(name.to_owned()).or_insert_with(|| {
                inventory.hosts.push(Host {
                    name: name.to_owned(),
                    ..Host::default()
                });
                inventory.hosts.len() - 1
            })
        };
        let labelled_by_host = self.host.is_empty() && is_host(&self.label);
        let default_host = if labelled_by_host {
            &self.label
        } else {
            &self.host
        };
        if self.devices.is_empty() {
            let named = Vec::from_iter(self.networks.keys().filter(|name| !name.is_empty()));
            or_blank(&named).for_each(|name| _ = number_of(name.map_or(default_host, |it| it)));
        }
        for index in 0..gpus {
            let device = self.devices.get(&index);
            if let Some(Device { host: name, .. }) = device {
                host = number_of(if name.is_empty() { default_host } else { name });
            }
            inventory.gpus.push(Gpu {
                host,
                rank: self.has_ranks().then_some(index),
                ordinal: device.map_or(index, |device| device.ordinal),
                name: device.map_or_default(|device| device.name.replace(" (simulated)", "")),
                pci_address: device.and_then(|device| device.pci_address.clone()),
                ..Gpu::default()
            });
        }
        // Lines that name no host may be those of any.
        let unnamed = self.networks.get("").filter(|_| self.networks.len() == 1);
        for host in &mut inventory.hosts {
            let name = short_name(&host.name);
            if let Some(network) = self.networks.get(name).or(unnamed) {
                network.describe(host);
            }
        }
        // Only the first rank prints these.
        if let Some(first) = inventory.hosts.first_mut() {
            first.driver_version.clone_from(&self.driver);
            first.cuda_version = self.cuda;
            first.environment.clone_from(&self.environment);
        }
        inventory
    }
}

const UNNAMED: &str = "host #";

/// What stands for the name of a job's host, where a log leaves that out.
pub(super) fn unnamed_host(index: usize) -> String {
    format!("{UNNAMED}{}", index + 1)
}

/// Whether a log gave this name, so that it means the same host in another log.
pub fn is_host_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with(UNNAMED)
}

/// A variable of NCCL or CUDA. The rest of an environment may hold secrets.
pub(super) fn setting(assignment: &str) -> Option<(String, String)> {
    let (name, value) = assignment.split_once('=')?;
    (name.starts_with("NCCL_") || name.starts_with("CUDA_"))
        .then(|| (excerpt(name), excerpt(value)))
}

/// The sysfs form of `00000000:1B:00` or `0000:1b:00.0`.
pub(super) fn pci_address(text: &str) -> Option<String> {
    let mut parts = text
        .split([':', '.'])
        .map(|part| u32::from_str_radix(part, 16).ok());
    let (domain, bus, device) = (parts.next()??, parts.next()??, parts.next()??);
    Some(format!("{domain:04x}:{bus:02x}:{device:02x}.0"))
}
