//! Reads a machine file: its base, its overrides, and whether it makes sense.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;

use serde::Deserialize;
use toml::{Table, Value};

use super::hardware::Hardware;
use super::spec::{Board, End, MAX_GPUS, Spec, StatedLink, require};

macro_rules! built_in {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../data/machines/", $name, ".toml")))),*]
    };
}

/// Each built-in machine's name and text.
pub const BUILT_IN: [(&str, &str); 5] =
    built_in!("hgx-h100", "hgx-a100", "pcie-4x", "gh200", "gb200-nvl72");

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Other values for some GPUs.
#[derive(Deserialize)]
struct Override {
    #[serde(default)]
    gpus: Vec<usize>,
    #[serde(default)]
    hosts: Vec<usize>,
    /// A built-in machine, whose chip and memory these GPUs get.
    like: Option<String>,
    #[serde(flatten)]
    tables: Table,
}

pub fn text_of(name_or_path: &str) -> Result<String, String> {
    let not_built_in = match built_in(name_or_path) {
        Ok(text) => return Ok(text.to_owned()),
        Err(reason) => reason,
    };
    let mut bytes = Vec::new();
    File::open(name_or_path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("{not_built_in}, and cannot be read as a file: {error}"))?;
    Ok(String::from_utf8_lossy_owned(bytes))
}

fn built_in(name: &str) -> Result<&'static str, String> {
    let found = BUILT_IN.iter().find(|(known, _)| *known == name);
    found.map(|(_, text)| *text).ok_or_else(|| {
        let names = BUILT_IN.map(|(name, _)| name).join(", ");
        format!("`{name}` is not a built-in machine ({names})")
    })
}

pub fn parse(text: &str) -> Result<Hardware, String> {
    let small = text.len() as u64 <= MAX_FILE_BYTES;
    require(small, "a machine file holds at most 1 MiB")?;
    let mut table = with_base(text)?;
    let overrides: Vec<Override> = match table.remove("override") {
        Some(list) => typed(list).map_err(|error| format!("override: {error}"))?,
        None => Vec::new(),
    };
    let common = take_tables(&mut table, &Board::TABLES);
    let spec: Spec = typed(table)?;
    let boards = boards(&spec, &common, overrides)?;
    let hardware = Hardware::new(spec, boards);
    check(&hardware)?;
    Ok(hardware)
}

fn with_base(text: &str) -> Result<Table, String> {
    let mut own: Table = toml::from_str(text).map_err(|error| error.to_string())?;
    let Some(base) = own.remove("base") else {
        return Ok(own);
    };
    let name = base.as_str().ok_or("`base` must be a name in quotes")?;
    let mut table = with_base(built_in(name)?)?;
    merge(&mut table, &own);
    Ok(table)
}

fn merge(table: &mut Table, changes: &Table) {
    for (key, change) in changes {
        match (table.get_mut(key), change) {
            (Some(Value::Table(inner)), Value::Table(changes)) => merge(inner, changes),
            _ => drop(table.insert(key.clone(), change.clone())),
        }
    }
}

fn take_tables(table: &mut Table, keys: &[&str]) -> Table {
    let entries = keys.iter().filter_map(|&key| table.remove_entry(key));
    entries.collect()
}

fn typed<'a, T: Deserialize<'a>>(value: impl Into<Value>) -> Result<T, String> {
    let result = value.into().try_into::<T>();
    result.map_err(|error| error.to_string().trim().replace('\n', " "))
}

fn boards(spec: &Spec, common: &Table, overrides: Vec<Override>) -> Result<Vec<Board>, String> {
    let (hosts, per_host) = (spec.hosts.0 as usize, spec.gpus.0 as usize);
    let count = hosts * per_host;
    require(
        count <= MAX_GPUS,
        &format!("a machine holds at most {MAX_GPUS} GPUs"),
    )?;
    require(
        overrides.len() <= MAX_GPUS,
        &format!("there are more than {MAX_GPUS} overrides"),
    )?;
    let plain: Board = typed(common.clone())?;
    let mut changed: Vec<Option<Table>> = vec![None; count];
    for change in overrides {
        let chosen = !change.gpus.is_empty() || !change.hosts.is_empty();
        require(chosen, "an override needs `gpus` or `hosts`")?;
        let exist = change.gpus.iter().all(|&gpu| gpu < count)
            && change.hosts.iter().all(|&host| host < hosts);
        let beyond = format!("an override is out of range: {count} GPUs on {hosts} hosts");
        require(exist, &beyond)?;
        let mut tables = match &change.like {
            Some(name) => take_tables(&mut with_base(built_in(name)?)?, &["gpu", "memory"]),
            None => Table::new(),
        };
        merge(&mut tables, &change.tables);
        let of_hosts =
            (change.hosts.iter()).flat_map(|host| host * per_host..(host + 1) * per_host);
        for gpu in BTreeSet::from_iter(of_hosts.chain(change.gpus.iter().copied())) {
            merge(changed[gpu].get_or_insert_with(|| common.clone()), &tables);
        }
    }
    let board = |(gpu, table): (usize, Option<Table>)| match table {
        Some(table) => typed(table).map_err(|error| format!("override of GPU {gpu}: {error}")),
        None => Ok(plain.clone()),
    };
    changed.into_iter().enumerate().map(board).collect()
}

fn check(hardware: &Hardware) -> Result<(), String> {
    let spec = &hardware.spec;
    let noise = (0.0..=10.0).contains(&spec.noise);
    require(noise, "`noise` must be between 0 and 10")?;
    let usable = !hardware.usable_nodes().is_empty();
    require(usable, "`allowed_nodes` must hold the node of a socket")?;
    hardware.check_network()?;
    if let Some(peers) = &spec.peers {
        let whole = peers.len() == hardware.boards.len();
        require(whole, "`peers` must hold one list for each GPU")?;
        (peers
            .iter()
            .flatten()
            .try_for_each(|&gpu| hardware.check_gpu(gpu)))
        .map_err(|reason| format!("`peers`: {reason}"))?;
    }
    for (number, link) in (1..).zip(&spec.links) {
        check_link(link, hardware).map_err(|reason| format!("link {number}: {reason}"))?;
    }
    for (number, fault) in (1..).zip(&spec.faults) {
        let gpu = fault.gpu;
        (fault.check(hardware))
            .map_err(|reason| format!("fault {number} does not apply to GPU {gpu}: {reason}"))?;
    }
    Ok(())
}

fn check_link(link: &StatedLink, hardware: &Hardware) -> Result<(), String> {
    // Only a GPU can do the work, so reads need one at the far end, and writes at the near end.
    let is_gpu = |end| match end {
        End::Gpu(gpu) => hardware.check_gpu(gpu).map(|()| true),
        End::Host => Ok(false),
    };
    let (can_write, can_read) = (is_gpu(link.from)?, is_gpu(link.to)?);
    let applies = (can_read && link.read.or(link.rate).or(link.latency_ns).is_some())
        || (can_write && link.write.or(link.rate).is_some());
    require(applies, "it has no effect; give it a `rate`")
}
