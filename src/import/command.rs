//! Command lines in a paste, which may hold the only record of a size or a collective's name.

use std::collections::{BTreeMap, BTreeSet};

use super::machine::setting;

pub(super) const NVBANDWIDTH: &str = "nvbandwidth";
pub(super) const NCCL_TESTS: &str = "nccl-tests";
/// NCCL's own log, in any program.
pub(super) const NCCL: &str = "NCCL";

#[derive(Debug, Default)]
pub(super) struct CommandLine {
    /// The collective, if the program is one of nccl-tests.
    pub collective: Option<String>,
    /// Each flag with its values.
    flags: Vec<(String, Vec<String>)>,
    /// The program is named more than once, so its flags cannot be matched with its output.
    pub ambiguous: bool,
    pub environment: BTreeMap<String, String>,
    pub launch: Launch,
    /// `numactl` chooses where the host's buffers lie.
    pub is_bound: bool,
}

/// How many processes a command starts, and where.
#[derive(Debug, Default)]
pub(super) struct Launch {
    pub processes: Option<usize>,
    pub per_host: Option<usize>,
    pub hosts: Option<usize>,
}

impl Launch {
    /// Reads the words before the program.
    fn parse(words: &[&str]) -> Self {
        let Some(at) = words.iter().position(is_launcher) else {
            // Anything but a prompt and variables may be another launcher.
            let is_direct = words.iter().all(|word| !word.starts_with('-'));
            return Self {
                processes: is_direct.then_some(1),
                ..Self::default()
            };
        };
        let mut flags = CommandLine::default();
        for word in &words[at..] {
            // Open MPI's long flags have one dash, and Slurm's short ones may hold their value.
            let is_long =
                word.starts_with('-') && word.chars().nth(2).is_some_and(char::is_alphabetic);
            match is_long && !word.starts_with("--") {
                true => flags.add(&format!("-{word}")),
                false => flags.add(word),
            }
        }
        let value = |names: &[&str]| {
            let (_, values) = flags
                .flags
                .iter()
                .find(|(flag, _)| names.contains(&&flag[..]))?;
            values.first().map(String::as_str)
        };
        let number = |names: &[&str]| value(names)?.parse::<usize>().ok().filter(|&it| it > 0);
        let (hosts, per_host) = if file_name(words[at]) == "srun" {
            (number(&["-N", "--nodes"]), number(&["--ntasks-per-node"]))
        } else {
            let listed =
                value(&["-H", "--host", "--hosts"]).filter(|list| !list.contains(['$', '<']));
            let names = listed.map(|list| list.split(',').filter_map(|it| it.split(':').next()));
            let mapped = value(&["--map-by"])
                .and_then(|it| it.strip_prefix("ppr:")?.split_once(":node")?.0.parse().ok());
            (
                names.map(|it| BTreeSet::from_iter(it).len()),
                number(&["-N", "--npernode", "--ppn"]).or(mapped),
            )
        };
        let all = hosts.and_then(|hosts| hosts.checked_mul(per_host?));
        Self {
            processes: number(&["-n", "--np", "--ntasks"]).or(all),
            per_host,
            hosts,
        }
    }
}

fn is_launcher(word: &&str) -> bool {
    ["mpirun", "mpiexec", "srun"].contains(&file_name(word))
}

impl CommandLine {
    /// Reads a line that starts one of the programs, as opposed to one that mentions it.
    pub fn parse(line: &str) -> Option<Self> {
        if line.len() > 1 << 14 {
            return None;
        }
        let spaced = line.replace(';', " ; ");
        let unquoted = |word| str::trim_matches(word, ['"', '\'', ',', '[', ']', '`']);
        let words: Vec<&str> = spaced.split_ascii_whitespace().map(unquoted).collect();
        let mut starts = (0..words.len()).filter(|&at| starts_program(&words, at));
        let (before, from) = words.split_at(starts.next()?);
        let (program, arguments) = from.split_first()?;
        let mut command = Self {
            collective: collective_of(program).map(str::to_owned),
            ambiguous: starts.next().is_some(),
            environment: before.iter().filter_map(|word| setting(word)).collect(),
            launch: Launch::parse(before),
            is_bound: before.iter().any(|word| file_name(word) == "numactl"),
            ..Self::default()
        };
        for word in arguments.iter().take_while(|word| !ends_command(word)) {
            command.add(word);
        }
        Some(command)
    }

    fn add(&mut self, word: &str) {
        let attached = if word.starts_with("--") {
            word.split_once('=')
        } else {
            word.split_at_checked(2)
                .filter(|(_, value)| !value.is_empty())
        };
        if word.starts_with('-') {
            let (flag, value) = attached.map_or((word, None), |(flag, value)| (flag, Some(value)));
            let values = value.map(str::to_owned).into_iter().collect();
            self.flags.push((flag.to_owned(), values));
        } else if let Some((_, values)) = self.flags.last_mut() {
            values.push(word.to_owned());
        }
    }

    /// The values of a flag, if it was given. Its long form may be abbreviated.
    pub fn values(&self, short: &str, long: &str) -> Option<Vec<&str>> {
        let meant = |flag: &str| flag == short || (flag.len() > 2 && long.starts_with(flag));
        let mut given = self.flags.iter().filter(|(flag, _)| meant(flag)).peekable();
        given.peek()?;
        Some(
            given
                .flat_map(|(_, values)| values)
                .map(String::as_str)
                .collect(),
        )
    }

    pub fn number<T: std::str::FromStr>(&self, short: &str, long: &str) -> Option<T> {
        self.values(short, long)?.first()?.parse().ok()
    }

    /// A size as nccl-tests takes it, such as `8G`.
    pub fn bytes(&self, short: &str, long: &str) -> Option<u64> {
        let word = *self.values(short, long)?.first()?;
        parse_size::Config::new()
            .with_binary()
            .parse_size(word)
            .ok()
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\', '$', '#', '>'])
        .next()
        .unwrap_or(path)
}

/// `all_reduce` for `build/all_reduce_perf`.
pub(super) fn collective_of(path: &str) -> Option<&str> {
    let name = file_name(path).trim_suffix("_mpi").strip_suffix("_perf")?;
    let known = [
        "reduce",
        "gather",
        "scatter",
        "broadcast",
        "alltoall",
        "sendrecv",
        "hypercube",
    ];
    (name.len() < 32 && known.iter().any(|part| name.contains(part))).then_some(name)
}

fn ends_command(word: &str) -> bool {
    word.starts_with(['|', '>', '&', ';', '#']) || word.starts_with("2>")
}

fn starts_program(words: &[&str], at: usize) -> bool {
    let Some((before, [word, after @ ..])) = words.split_at_checked(at) else {
        return false;
    };
    if file_name(word).trim_end_matches(".exe") != NVBANDWIDTH && collective_of(word).is_none() {
        return false;
    }
    match after.first() {
        Some(next) if !ends_command(next) => next.starts_with('-') && next.len() > 1,
        // With no flags it could be a folder, or a word in a sentence.
        _ => {
            let after_prompt = before
                .last()
                .is_some_and(|last| last.ends_with(['$', '#', '%', '+']));
            let runs = after_prompt || word.contains("./") || word.contains(".\\");
            (runs || before.iter().any(is_launcher)) && before.last() != Some(&"cd")
        }
    }
}
