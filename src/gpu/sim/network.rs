//! The NICs of each host, and what their sensors say.

use super::fault::Kind;
use super::hardware::Hardware;
use super::values::require;
use crate::report::{NearNic, Nic, NicKind, NicReading, PcieHop, PcieLink, PortState};

/// They are the functions of one PCI device.
const MOST_NICS_PER_GPU: usize = 8;
const SPARE_LINK: PcieLink = PcieLink {
    generation: 3,
    lanes: 8,
};

impl Hardware {
    pub fn nic_count(&self) -> usize {
        self.spec.network.nics.0 as usize
    }

    /// The number, within its host, of the NIC that serves a GPU.
    pub fn nic_of(&self, gpu: usize) -> usize {
        let (nics, gpus) = (self.nic_count(), self.host_mates(gpu).len());
        match nics > gpus {
            true => (self.ordinal(gpu) * nics).div_ceil(gpus),
            false => self.ordinal(gpu) * nics / gpus,
        }
    }

    /// The GPU, on the host of `gpu`, beside which a NIC is plugged in.
    fn gpu_beside(&self, gpu: usize, nic: usize) -> usize {
        let mates = self.host_mates(gpu);
        match self.nic_count() > mates.len() {
            true => mates.start + nic * mates.len() / self.nic_count(),
            false => mates.start + (nic * mates.len()).div_ceil(self.nic_count()),
        }
    }

    /// The faults of one NIC on the host of `gpu`, among others of the GPUs that it serves.
    pub fn faults_of_nic(&self, gpu: usize, nic: usize) -> impl Iterator<Item = Kind> {
        let served = self
            .host_mates(gpu)
            .filter(move |&it| self.nic_of(it) == nic);
        served.flat_map(|gpu| self.faults_of(gpu))
    }

    pub fn leaf(&self, host: usize) -> usize {
        let hosts_per_leaf = self.spec.network.hosts_per_leaf;
        hosts_per_leaf.map_or(0, |count| host / count.0 as usize)
    }

    pub fn check_network(&self) -> Result<(), String> {
        let fits = self.nic_count() <= MOST_NICS_PER_GPU * self.host_mates(0).len();
        require(fits, "`network.nics` allows at most 8 for each GPU")?;
        let has_rate = self.nic_count() == 0 || self.spec.network.rate.is_some();
        require(has_rate, "`network.nics` needs `network.rate`")
    }

    /// Refuses a fault of the network that could have no effect.
    pub fn check_network_fault(&self, kind: Kind) -> Result<(), String> {
        let rate = self.spec.network.rate.filter(|_| self.nic_count() > 0);
        let rate = rate.ok_or("its host has no NICs; set `network.nics`")?.0;
        match kind {
            Kind::NicRate { gbit } => {
                require(gbit.0 < rate, &format!("its NIC has {rate} Gb/s at best"))
            }
            Kind::NicSlow { share } | Kind::LeafSlow { share } | Kind::CpuWait { share }
                if share.0 == 1.0 =>
            {
                Err("`share` must be below 1".into())
            }
            Kind::LeafSlow { .. } => require(
                self.leaf(self.spec.hosts.0 as usize - 1) > 0,
                "all hosts are on one leaf; lower `network.hosts_per_leaf`",
            ),
            _ => Ok(()),
        }
    }

    /// The NICs on the host of `gpu`: those for the GPUs, one that was never cabled, and one for
    /// management. `None` for a machine whose file describes no network.
    pub fn describe_nics(&self, gpu: usize) -> Option<Vec<Nic>> {
        let (host, count) = (self.host(gpu), self.nic_count());
        let uncabled = Nic {
            kind: NicKind::Roce,
            state: Some(PortState::Down),
            physical_state: Some("Disabled".into()),
            ..self.plug(adapter(host, count), "0000:08:00.0", "0000:00:08.0")
        };
        let management = Nic {
            name: "eno1".into(),
            state: Some(PortState::Active),
            rate_gbit: Some(1.0),
            netdev: Some("eno1".into()),
            ip_addresses: vec![format!("10.0.{}.{}", host / 250, host % 250 + 1)],
            ..Nic::default()
        };
        let management = self.plug(management, "0000:01:00.0", "0000:00:01.0");
        let nics = (0..count).map(|nic| self.describe_nic(gpu, nic));
        let nics = nics.chain(self.on_metal(uncabled)).chain([management]);
        (count > 0).then(|| nics.collect())
    }

    /// Puts an adapter on a root port of the first socket.
    fn plug(&self, nic: Nic, address: &str, port: &str) -> Nic {
        let hop = PcieHop {
            device: address.into(),
            port: port.into(),
            device_max: Some(SPARE_LINK),
            port_max: Some(SPARE_LINK),
            acs_redirect: None,
        };
        self.with_path(nic, vec![(hop, SPARE_LINK)], 0)
    }

    /// `path` has each hop with what it trained to.
    fn with_path(&self, nic: Nic, path: Vec<(PcieHop, PcieLink)>, node: u32) -> Nic {
        let pci_address = path.first().map(|(hop, _)| hop.device.clone());
        let path = self.on_metal(path).unwrap_or_default();
        Nic {
            pci_address,
            pcie_max: path.first().and_then(|(hop, _)| hop.device_max),
            pcie_hops: path.iter().map(|&(_, link)| Some(link)).collect(),
            pcie_path: path.into_iter().map(|(hop, _)| hop).collect(),
            numa_node: self.on_metal(node),
            virtual_function: self.on_metal(false),
            ..nic
        }
    }

    fn describe_nic(&self, gpu: usize, nic: usize) -> Nic {
        let gpu = self.gpu_beside(gpu, nic);
        let (first, function) = (self.switch_mates(gpu).start, nic - self.nic_of(gpu));
        let mut path = Vec::from_iter(self.pcie_path(gpu).into_iter().zip(self.pcie_links(gpu)));
        // The lanes of a GPU with C2C say nothing of its host's slots.
        let link = match self.boards[gpu].has_c2c() {
            true => PcieLink {
                generation: 5,
                lanes: 16,
            },
            false => self.pcie_ends(gpu)[0].device,
        };
        let own = PcieHop {
            device: self.address(gpu, 4, 0, function),
            port: match path.len() {
                1 => self.address(gpu, 0, 2, 0),
                _ => self.address(first, 2, gpu - first, 1),
            },
            device_max: Some(link),
            port_max: Some(link),
            ..path[0].0.clone()
        };
        path[0] = (own, link);
        let reading = self.read_nic(gpu, nic, 0.0);
        let physical_state = reading.rate_gbit.map_or("Polling", |_| "LinkUp");
        let described = Nic {
            state: reading.state,
            physical_state: Some(physical_state.into()),
            rate_gbit: reading.rate_gbit,
            netdev: Some(format!("ib{nic}")),
            ..adapter(self.host(gpu), nic)
        };
        self.with_path(described, path, self.socket(gpu))
    }

    /// Those of the GPUs' NICs that are among `wanted`.
    pub fn read_nics(&self, gpu: usize, wanted: &[NearNic], now: f64) -> Vec<NicReading> {
        let nics = (0..self.nic_count()).filter(|&nic| wanted.iter().any(|it| it.nic == name(nic)));
        nics.map(|nic| self.read_nic(gpu, nic, now)).collect()
    }

    /// `None` if the port is down.
    pub fn trained_gbit(&self, gpu: usize, nic: usize) -> Option<f64> {
        let trained = |rate: f64, kind| match kind {
            Kind::NicDown {} => None,
            Kind::NicRate { gbit } => Some(rate.min(gbit.0)),
            _ => Some(rate),
        };
        (self.faults_of_nic(gpu, nic)).try_fold(self.spec.network.rate?.0, trained)
    }

    fn read_nic(&self, gpu: usize, nic: usize, now: f64) -> NicReading {
        let rate_gbit = self.trained_gbit(gpu, nic);
        let errors = self.faults_of_nic(gpu, nic).map(|kind| match kind {
            Kind::NicErrors { per_second } => (per_second.0 * now) as u64,
            _ => 0,
        });
        let errors = errors.fold(0, u64::saturating_add);
        let mut reading = NicReading {
            nic: name(nic),
            state: Some(rate_gbit.map_or(PortState::Down, |_| PortState::Active)),
            rate_gbit,
            ..NicReading::default()
        };
        for (name, count, largest) in [
            ("symbol_error", errors, 0xffff),
            ("port_rcv_errors", errors, 0xffff),
            ("packet_seq_err", errors, u64::MAX),
            ("link_downed", rate_gbit.is_none().into(), 0xff),
        ] {
            reading.add_counter(name, count.min(largest), largest);
        }
        reading
    }
}

pub fn name(nic: usize) -> String {
    format!("mlx5_{nic}")
}

fn adapter(host: usize, nic: usize) -> Nic {
    Nic {
        name: name(nic),
        port: Some(1),
        kind: NicKind::Infiniband,
        firmware: Some("51.51.1000".into()),
        guid: Some(format!("5151:0000:{host:04x}:{nic:04x}")),
        ..Nic::default()
    }
}
