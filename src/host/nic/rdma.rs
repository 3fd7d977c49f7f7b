//! InfiniBand, RoCE and EFA devices.

use super::netdev::Interface;
use crate::host::files::Dir;
use crate::host::pci::Function;
use crate::report::{Nic, NicKind, PortState};

pub const CLASS: &str = "sys/class/infiniband";

pub struct Device {
    name: String,
    files: Dir,
    pub function: Option<Function>,
}

pub fn devices(root: &Dir) -> Vec<Device> {
    let device = |name: String| {
        let files = root.dir(CLASS).dir(&name);
        Device {
            function: Function::behind(&files),
            name,
            files,
        }
    };
    root.numbered_names(CLASS).into_iter().map(device).collect()
}

impl Device {
    pub fn ports(&self, interfaces: &[Interface]) -> Vec<Nic> {
        let numbers = self.files.numbered_names("ports").into_iter();
        let numbers = numbers.filter_map(|number| number.parse().ok());
        numbers.map(|port| self.port(port, interfaces)).collect()
    }

    fn port(&self, port: u32, interfaces: &[Interface]) -> Nic {
        let files = self.files.dir(format!("ports/{port}"));
        let link = Link::read(&files);
        // EFA gives zeros for what it does not have.
        let stated = |file| {
            let text = self.files.text(file);
            text.filter(|text| !text.chars().all(|it| "0.:".contains(it)))
        };
        let is_its_own = |it: &&Interface| {
            self.function.is_some() && it.function == self.function && it.port() == port
        };
        // Partitions and switch representors have the same function and port, and longer names.
        let own = interfaces
            .iter()
            .filter(is_its_own)
            .min_by_key(|it| it.name.len());
        let netdev = own.map(|it| it.name.clone());
        Nic {
            name: self.name.clone(),
            port: Some(port),
            kind: self.kind(&files),
            state: link.state,
            physical_state: link.physical_state,
            rate_gbit: link.rate_gbit,
            model: stated("hca_type"),
            firmware: stated("fw_ver"),
            guid: stated("node_guid"),
            netdev: netdev.or_else(|| files.text("gid_attrs/ndevs/0")),
            // mlx5 makes one device of a bond's ports. The bond's own name is better, if visible.
            bond: self.name.contains("_bond_").then(|| self.name.clone()),
            ..Nic::default()
        }
    }

    fn kind(&self, port: &Dir) -> NicKind {
        let driver = self.function.as_ref().and_then(Function::driver);
        let is_iwarp = label(&self.files, "node_type").as_deref() == Some("RNIC");
        match port.text("link_layer").as_deref() {
            _ if driver.as_deref() == Some("efa") => NicKind::Efa,
            Some("InfiniBand") => NicKind::Infiniband,
            Some("Ethernet") if !is_iwarp => NicKind::Roce,
            _ => NicKind::OtherRdma,
        }
    }
}

pub struct Link {
    pub state: Option<PortState>,
    pub physical_state: Option<String>,
    pub rate_gbit: Option<f64>,
}

impl Link {
    pub fn read(port: &Dir) -> Self {
        let state = label(port, "state").and_then(|word| PortState::named(&word));
        let rate = state.and_then(|_| port.text("rate"));
        Self {
            state,
            physical_state: label(port, "phys_state").filter(|it| !it.starts_with('<')),
            rate_gbit: rate.and_then(|text| PortState::rate_gbit(state, &text)),
        }
    }
}

/// The words of a file such as `4: ACTIVE`.
fn label(files: &Dir, file: &str) -> Option<String> {
    Some(files.text(file)?.split_once(": ")?.1.to_owned())
}
