//! linkgauge's own text. The run had sensors and experiments, so its findings are kept as they are.

use std::sync::LazyLock;

use regex::Regex;
use serde::de::{DeserializeOwned, IntoDeserializer, value};

use super::MAX_GPUS;
use super::collector::{Collector, LoggedRun};
use super::lines::{excerpt, pattern};
use super::machine::Device;
use crate::report::{Conclusion, Finding};

/// A pattern that every line has that can start it.
pub(super) const SIGN: &str = r"linkgauge \d|\(cause |Verdict: ";

const PROGRAM: &str = "linkgauge";
/// More than one screen of a report holds.
const MOST_FINDINGS: usize = 256;
const MOST_LINES: usize = 64;

static TITLE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^linkgauge (\d[^ ,]*)( (?:run|check|sweep|doctor)(?:,|$)|, in the format of nccl-tests)",
    )
});
static HEADING: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^(FAULT|WARNING|INFO) ([a-z0-9-]{1,40})( .+)? \(cause (\w+)\)$"));
static VERDICT: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^Verdict: (healthy|degraded|failed|inconclusive) \(.*\)$"));

pub(super) struct Own {
    run: LoggedRun,
    /// It follows a table of nccl-tests, which has a reader of its own.
    ends_table: bool,
    conclusion: Conclusion,
    /// The lines so far of the latest finding.
    lines: usize,
}

fn uncommented(line: &str) -> &str {
    line.trim_start_matches(['#', ' '])
}

pub(super) fn opens(line: &str) -> bool {
    [&TITLE, &HEADING, &VERDICT]
        .iter()
        .any(|it| it.is_match(uncommented(line)))
}

fn keyword<T: DeserializeOwned>(word: &str) -> Option<T> {
    T::deserialize(IntoDeserializer::<value::Error>::into_deserializer(
        word.to_lowercase(),
    ))
    .ok()
}

/// The numbers in `0-3, 6`.
fn numbers(ranges: &str) -> Vec<usize> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(MAX_GPUS - 1))
    };
    ranges
        .split(", ")
        .filter_map(range)
        .flatten()
        .take(MAX_GPUS)
        .collect()
}

/// Those that a summary is about: the GPUs before its colon, or else the first that it names.
fn gpus_in(summary: &str) -> Vec<usize> {
    static GPUS: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"GPUs? ([0-9-]+(?:, [0-9-]+)*)(?: \([^)]*\))?(:)?"));
    let best = GPUS
        .captures_iter(summary)
        .min_by_key(|it| it.get(2).is_none());
    best.map_or_default(|it| numbers(&it[1]))
}

impl Own {
    pub fn new(label: &str, line: &str) -> Self {
        Self {
            run: LoggedRun::new(PROGRAM, label),
            ends_table: line.starts_with('#'),
            conclusion: Conclusion::default(),
            lines: MOST_LINES,
        }
    }

    pub fn ends_table(&self) -> bool {
        self.ends_table
    }

    pub fn is_concluded(&self) -> bool {
        self.conclusion.verdict.is_some()
    }

    /// Whether a line starts the text of another run.
    pub fn is_restarted_by(&self, line: &str) -> bool {
        TITLE.is_match(uncommented(line))
            && (!self.ends_table || !self.conclusion.findings.is_empty())
    }

    /// Reads a line, and says whether no other reader needs it.
    pub fn line(&mut self, line: &str) -> bool {
        let text = uncommented(line);
        if let Some(title) = TITLE.captures(text) {
            self.run.machine.version = Some(excerpt(&title[1]));
            self.ends_table = title[2].starts_with(',');
        } else if let Some(verdict) = VERDICT.captures(text) {
            self.conclusion.verdict = keyword(&verdict[1]);
            self.label(text);
        } else if let Some(heading) = HEADING.captures(text) {
            self.begin(&heading);
        } else if self.lines < MOST_LINES {
            self.lines += 1;
            self.add(&excerpt(&text.replace("  ", " ")));
        } else if self.ends_table {
            return false;
        } else if text.starts_with("SIMULATED") || text.starts_with("STAND-IN") {
            self.label(&text.to_lowercase());
        } else {
            self.machine(text);
        }
        true
    }

    fn label(&mut self, text: &str) {
        let labels = ["simulated", "stand-in"].into_iter();
        if let Some(label) = labels.into_iter().find(|label| text.contains(label)) {
            self.run.machine.build = label.to_owned();
        }
    }

    /// Reads `node01: GPUs 0-7 (NAME), driver 580.95`.
    fn machine(&mut self, line: &str) -> Option<()> {
        static MODEL: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"GPUs? ([0-9-]+(?:, [0-9-]+)*) \(([^)]*)\)"));
        let (host, models) = line
            .split_once(": ")
            .filter(|it| !it.0.contains(' ') && it.1.starts_with("GPU"))?;
        let first = self.run.machine.listed();
        for model in MODEL.captures_iter(models) {
            for gpu in numbers(&model[1])
                .into_iter()
                .filter(|&gpu| gpu >= first)
                .take(64)
            {
                let device = Device {
                    name: excerpt(&model[2]),
                    host: excerpt(host),
                    ordinal: gpu - first,
                    ..Device::default()
                };
                self.run.machine.add(gpu, device);
            }
        }
        Some(())
    }

    fn begin(&mut self, heading: &regex::Captures) -> Option<()> {
        self.lines = MOST_LINES;
        let findings = &mut self.conclusion.findings;
        let subject = heading
            .get(3)
            .map(|it| format!("{}:", excerpt(it.as_str().trim_ascii())));
        let finding = Finding {
            code: heading[2].to_owned(),
            severity: keyword(&heading[1])?,
            confidence: keyword(&heading[4])?,
            gpus: Vec::new(),
            components: Vec::new(),
            alternatives: false,
            summary: subject.unwrap_or_default(),
            evidence: Vec::new(),
            next: String::new(),
        };
        (findings.len() < MOST_FINDINGS).then(|| findings.push(finding))?;
        self.lines = 0;
        Some(())
    }

    /// A line starts a part of the latest finding, or goes on with its last part.
    fn add(&mut self, line: &str) -> Option<()> {
        let finding = self.conclusion.findings.last_mut()?;
        let is_part = ["Part: ", "Or: ", "And: ", "The JSON lists "]
            .iter()
            .any(|it| line.starts_with(it));
        if let Some(next) = line.strip_prefix("Next: ") {
            finding.next = next.to_owned();
        } else if let Some(evidence) = line.strip_prefix("- ").or(is_part.then_some(line)) {
            finding.evidence.push(evidence.to_owned());
        } else if !line.is_empty() {
            let next = Some(&mut finding.next).filter(|it| !it.is_empty());
            let last = next
                .or(finding.evidence.last_mut())
                .unwrap_or(&mut finding.summary);
            last.extend([if last.is_empty() { "" } else { " " }, line]);
        }
        Some(())
    }

    pub fn finish(mut self, collector: &mut Collector) {
        for finding in &mut self.conclusion.findings {
            finding.gpus = gpus_in(&finding.summary);
        }
        collector.conclude(self.run, self.conclusion, self.ends_table);
    }
}
