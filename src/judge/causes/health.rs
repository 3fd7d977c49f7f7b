//! States that last: the fabric's health, the memory's errors, and what the kernel log says.

use crate::data::LIMITS;
use crate::judge::diagnosis::{Diagnosis, Subject};
use crate::judge::evidence::evidence;
use crate::report::words::{count, keyword};
use crate::report::{Code, Confidence, Gpu, RecoveryAction, Severity, Xid};
use crate::topology::{Node, Part};

pub(super) fn lasting_states(diagnosis: &mut Diagnosis) {
    degraded_fabric(diagnosis);
    memory_errors(diagnosis);
    xids(diagnosis);
}

fn degraded_fabric(diagnosis: &mut Diagnosis) {
    let state = |(index, node): (usize, &Node)| {
        let latest = (node.gpu.readings.iter().rev()).find_map(|it| it.fabric_problems.as_ref());
        let fabric = node.gpu.fabric.as_ref().filter(|it| it.ready);
        let problems = latest.or(fabric?.problems.as_ref()).into_iter().flatten();
        let mut signs = Vec::from_iter(problems.map(|it| keyword(it).replace('-', " ")));
        // Links also sleep to save power, so that alone shows nothing.
        let asleep = node.gpu.active_nvlinks().filter(|it| it.asleep).count();
        let is_slow = || {
            diagnosis.open().iter().any(|it| {
                it.is_faulty()
                    && it.link.is_some_and(|it| it.nvlink_count().is_some())
                    && it.traffic.involves(index)
            })
        };
        if asleep > 0 && (!signs.is_empty() || is_slow()) {
            signs.push(format!("{} asleep", count(asleep, "NVLink")));
        }
        (!signs.is_empty()).then(|| (signs.join(", "), index))
    };
    for (signs, gpus) in diagnosis.alike(diagnosis.topology.taking_part().filter_map(state)) {
        let subject = Subject::each(&gpus, Part::NvLinks);
        let lows = diagnosis.claim_through(&subject.parts);
        diagnosis.add(
            (Code::FabricDegraded, Severity::Fault, Confidence::Confirmed),
            subject,
            format!(
                "{}: the NVLink fabric reports: {signs}.",
                diagnosis.name(&gpus)
            ),
            evidence(diagnosis, &lows),
            "See Fabric in nvidia-smi -q, the bandwidth mode in nvidia-smi nvlink, and the fabric \
             manager's log. Reset the GPU; if it stays, have its cables and switches checked.",
        );
    }
}

fn memory_errors(diagnosis: &mut Diagnosis) {
    const RESET: &str =
        "Reset the GPU (nvidia-smi -r, as root) or reboot. If it returns, call the vendor.";
    let state = |gpu: &Gpu| {
        use RecoveryAction::*;
        let it = &gpu.error_state;
        let (code, severity, what, next) = if it.row_remap_failed == Some(true) {
            let what = "a bad row of memory could not be replaced by a spare".into();
            (
                Code::RowRemapFailed,
                Severity::Fault,
                what,
                "Return the GPU to the vendor.",
            )
        } else if let Some(pages) = it.retired_pages.filter(|&it| it >= LIMITS.retired.pages) {
            let what = format!("{pages} bad pages of memory have been retired");
            (
                Code::RowRemapFailed,
                Severity::Fault,
                what,
                "Return the GPU to the vendor.",
            )
        } else if let Some(errors @ 1..) = it.uncorrectable_ecc {
            let what = format!(
                "{} since the driver started it",
                count(errors as usize, "uncorrectable memory error")
            );
            (Code::EccUncorrectable, Severity::Fault, what, RESET)
        } else if let Some(action @ (Reset | Reboot | DrainP2p | DrainAndReset)) =
            it.recovery_action
        {
            let what = format!(
                "the driver asks for a recovery: {}",
                keyword(&action).replace('-', " ")
            );
            (Code::NeedsReset, Severity::Fault, what, RESET)
        } else if it.row_remap_pending == Some(true) {
            let what =
                "a bad row of memory is set aside, and will be replaced at the next reset".into();
            (
                Code::NeedsReset,
                Severity::Warning,
                what,
                "Reset the GPU when its jobs have ended.",
            )
        } else {
            return Option::None;
        };
        Some((code, severity, what, next))
    };
    let states =
        (diagnosis.topology.taking_part()).filter_map(|(index, it)| Some((state(it.gpu)?, index)));
    for ((code, severity, what, next), gpus) in diagnosis.alike(states) {
        let part = if code == Code::NeedsReset {
            Part::Gpu
        } else {
            Part::Memory
        };
        diagnosis.add(
            (code, severity, Confidence::Confirmed),
            Subject::each(&gpus, part),
            format!("{}: {what}.", diagnosis.name(&gpus)),
            Vec::new(),
            next,
        );
    }
}

/// Most codes are an application's own errors.
fn is_hardware(xid: &Xid) -> bool {
    let listed = if xid.nvswitch {
        &LIMITS.xid.fatal_sxids
    } else {
        &LIMITS.xid.hardware
    };
    listed.contains(&xid.code) || xid.fatal == Some(true)
}

fn quote(xid: &Xid) -> String {
    let when = xid.time.map(|it| {
        humantime::format_rfc3339_seconds(
            std::time::UNIX_EPOCH + std::time::Duration::from_secs(it.min(u32::MAX.into())),
        )
    });
    let when = when.map_or_default(|it| format!(", last at {it}"));
    format!("{xid} on {}{when}: {}", xid.pci_address, xid.message)
}

fn xids(diagnosis: &mut Diagnosis) {
    let (topology, inventory) = (diagnosis.topology, &diagnosis.report.inventory);
    for (index, node) in topology.taking_part() {
        let xids = Vec::from_iter(inventory.xids_of(index).filter(|it| is_hardware(it)));
        let Some(first) = xids.first() else {
            continue;
        };
        let lines = xids.iter().map(|it| quote(it));
        // One cause gives one finding, and the Xid is the better evidence for it.
        let known = diagnosis
            .findings
            .iter_mut()
            .find(|it| it.severity == Severity::Fault && it.gpus == [index]);
        if let Some(known) = known {
            known.evidence.extend(lines);
            continue;
        }
        // The log keeps its lines after a reset, but the driver then asks for nothing.
        let is_over = node.gpu.error_state.recovery_action == Some(RecoveryAction::None)
            && xids
                .iter()
                .all(|it| !it.during_run && LIMITS.xid.sets_recovery_action.contains(&it.code));
        let (severity, state) = match is_over {
            true => (Severity::Warning, ", and the driver has recovered since"),
            false => (Severity::Fault, ""),
        };
        diagnosis.add(
            (Code::Xid, severity, Confidence::Confirmed),
            Subject::each(&[index], Part::Gpu),
            format!(
                "{}: the kernel log has {first}, an error of the hardware or its firmware{state}.",
                diagnosis.name(&[index])
            ),
            lines.collect(),
            "Reboot the host. If it returns, send the vendor the output of nvidia-bug-report.sh.",
        );
    }
    for (index, host) in inventory.hosts.iter().enumerate() {
        let fatal = Vec::from_iter(
            host.xids
                .iter()
                .flatten()
                .filter(|it| it.nvswitch && is_hardware(it)),
        );
        if let Some(first) = fatal.first() {
            let subject = Subject {
                parts: vec![Part::NvSwitch(index)],
                ..Subject::default()
            };
            diagnosis.add(
                (Code::Xid, Severity::Fault, Confidence::Confirmed),
                subject,
                format!(
                    "{}: the kernel log has {first}, a fatal error of an NVSwitch.",
                    host.name
                ),
                fatal.iter().map(|it| quote(it)).collect(),
                "Reset all GPUs and NVSwitches, or reboot. If it returns, call the vendor.",
            );
        }
    }
}
