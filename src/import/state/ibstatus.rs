//! `ibstatus`.

use super::State;
use crate::import::lines::excerpt;
use crate::report::{NicKind, PortState};

#[derive(Default)]
pub(super) struct Ibstatus {
    /// The adapter and the number of the port that is being read.
    port: (String, u32),
}

/// Reads `Infiniband device 'mlx5_0' port 1 status:`.
fn heading(line: &str) -> Option<(&str, u32)> {
    let (name, rest) = (line.strip_prefix("Infiniband device '")?).split_once("' port ")?;
    Some((name, rest.strip_suffix(" status:")?.parse().ok()?))
}

pub(super) fn opens(line: &str) -> bool {
    heading(line).is_some()
}

/// Whether the state has this port already, so that it is now another host's.
pub(super) fn repeats(state: &State, line: &str) -> bool {
    let mut known = state.host.nics.iter().flatten();
    known.any(|it| it.state.is_some() && it.port.map(|port| (&it.name[..], port)) == heading(line))
}

impl Ibstatus {
    pub fn read(&mut self, line: &str, state: &mut State) -> bool {
        match heading(line) {
            Some((name, port)) => {
                self.port = (excerpt(name), port);
                !repeats(state, line)
            }
            None => self.value(line, state).is_some(),
        }
    }

    fn value(&self, line: &str, state: &mut State) -> Option<()> {
        let (key, value) = line.split_once(':')?;
        ["state", "phys state", "rate", "link_layer"]
            .contains(&key)
            .then_some(())?;
        state.programs.insert("ibstatus");
        let nic = state.nic(&self.port.0, self.port.1)?;
        // States come as `4: ACTIVE`.
        let value = value.rsplit(':').next()?.trim_ascii();
        match (key, value) {
            ("state", _) => nic.state = PortState::named(value),
            ("phys state", _) => nic.physical_state = Some(excerpt(value)),
            // Only the unit shows that the number is whole.
            ("rate", _) if value.contains(" Gb/sec") => {
                nic.rate_gbit = PortState::rate_gbit(nic.state, value);
            }
            ("link_layer", "Ethernet") => nic.kind = NicKind::Roce,
            ("link_layer", "InfiniBand") => nic.kind = NicKind::Infiniband,
            _ => {}
        }
        // Only RDMA adapters are listed.
        if nic.kind == NicKind::Ethernet {
            nic.kind = NicKind::OtherRdma;
        }
        Some(())
    }
}
