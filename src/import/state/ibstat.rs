//! `ibstat`.

use super::State;
use crate::import::lines::excerpt;
use crate::report::{Nic, NicKind, PortState};

#[derive(Default)]
pub(super) struct Ibstat {
    /// The adapter, with its latest port.
    nic: Nic,
}

fn adapter(line: &str) -> Option<&str> {
    line.strip_circumfix("CA '", '\'')
}

pub(super) fn opens(line: &str) -> bool {
    adapter(line).is_some()
}

/// Whether the state has this adapter already, so that it is now another host's.
pub(super) fn repeats(state: &State, line: &str) -> bool {
    let mut known = state.host.nics.iter().flatten();
    known.any(|it| it.state.is_some() && Some(&it.name[..]) == adapter(line))
}

impl Ibstat {
    pub fn read(&mut self, line: &str, state: &mut State) -> bool {
        if let Some(name) = adapter(line) {
            self.end_port(state);
            if repeats(state, line) {
                return false;
            }
            self.nic = Nic {
                name: excerpt(name),
                ..Nic::default()
            };
            return true;
        }
        let Some((key, value)) = line.split_once(':') else {
            return false;
        };
        let (value, text) = (value.trim_ascii(), || Some(excerpt(value.trim_ascii())));
        let nic = &mut self.nic;
        match key {
            "CA type" => nic.model = text(),
            "Firmware version" => nic.firmware = text(),
            "Node GUID" => nic.guid = text(),
            "Physical state" => nic.physical_state = text(),
            "State" => nic.state = PortState::named(value),
            "Rate" => nic.rate_gbit = PortState::rate_gbit(nic.state, value),
            "Link layer" if value == "Ethernet" => nic.kind = NicKind::Roce,
            "Link layer" => nic.kind = NicKind::Infiniband,
            _ => {
                let Some(port) = key.strip_prefix("Port ").and_then(|it| it.parse().ok()) else {
                    return false;
                };
                self.end_port(state);
                (self.nic.port, self.nic.kind) = (Some(port), NicKind::OtherRdma);
            }
        }
        true
    }

    fn end_port(&mut self, state: &mut State) -> Option<()> {
        let (port, read) = (self.nic.port?, self.nic.clone());
        (self.nic.port, self.nic.state, self.nic.rate_gbit) = (None, None, None);
        state.programs.insert("ibstat");
        *state.nic(&self.nic.name, port)? = read;
        Some(())
    }

    pub fn close(mut self, state: &mut State) {
        // The link layer comes last, so only it shows that the rate is whole.
        if self.nic.port.is_some() && self.nic.kind == NicKind::OtherRdma {
            self.nic.rate_gbit = None;
        }
        self.end_port(state);
    }
}
