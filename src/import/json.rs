//! Finds JSON documents among other lines, and tells whose they are.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::lines::pattern;
use super::{Refusal, nccl, nvbandwidth, saved};
use crate::report::Report;

/// Replaces the control characters in a document's strings, escaped or not, with spaces.
pub(super) fn defuse(json: &str) -> Cow<'_, str> {
    static UNPRINTABLE: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"(?x) \\[\\bfnrt]
            | \\u (00[0189][[:xdigit:]] | 007[fF] | 200[b-fB-F] | 202[89a-eA-E] | 206[6-9])
            | [\x7f-\x9f \u200b-\u200f \u2028-\u202e \u2066-\u2069]",
        )
    });
    // These searches are far quicker than the pattern, and most documents need no more.
    let is_plain = || json.is_ascii() && !json.contains('\\') && !json.contains('\x7f');
    // Logs are cleaned line by line instead.
    if !starts(json.trim_ascii_start()) || is_plain() {
        return json.into();
    }
    UNPRINTABLE.replace_all(json, |found: &regex::Captures| match &found[0] {
        r"\\" => r"\\",
        _ => " ",
    })
}

/// Whether text begins an object, or an array of objects.
pub(super) fn starts(text: &str) -> bool {
    let inner = text.strip_prefix('[').map_or(text, str::trim_ascii_start);
    inner.starts_with('{') || text == "["
}

/// Whether a line can be part of a document, unlike a launcher's message in the middle of one.
pub(super) fn continues(line: &str) -> bool {
    let inner = line.trim_start_matches(['[', ' ']).trim_prefix('-');
    (inner.bytes().next()).is_none_or(|first| first.is_ascii_digit() || b"{}],\"".contains(&first))
        || ["true", "false", "null"].contains(&inner.trim_end_matches(','))
}

pub(super) enum Document {
    Saved(Vec<Report>),
    Nvbandwidth(nvbandwidth::Json),
    Nccl(nccl::Json),
}

/// A document, gathered line by line.
#[derive(Default)]
pub(super) struct Capture {
    text: String,
    depth: usize,
    first_line: usize,
}

impl Capture {
    pub fn is_open(&self) -> bool {
        self.depth > 0
    }

    /// Adds a line. If the document ends there, gives what follows it.
    pub fn push<'a>(&mut self, number: usize, line: &'a str) -> Option<&'a str> {
        if !self.is_open() {
            self.first_line = number;
        }
        let (mut quoted, mut escaped) = (false, false);
        let last = line.bytes().position(|byte| {
            match byte {
                _ if escaped => escaped = false,
                b'\\' => escaped = true,
                b'"' => quoted = !quoted,
                b'{' | b'[' if !quoted => self.depth += 1,
                b'}' | b']' if !quoted => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            self.depth == 0
        });
        let (inside, after) = line.split_at_checked(last.map_or(line.len(), |last| last + 1))?;
        self.text.push_str(inside);
        self.text.push('\n');
        last.map(|_| after)
    }

    /// Ends the capture. JSON of other programs gives nothing; ours must be whole.
    pub fn take(&mut self) -> Result<Option<Document>, Refusal> {
        static OWN_KEY: LazyLock<Regex> =
            LazyLock::new(|| pattern(r#""(schema|nvbandwidth|nccl_version|out_of_place)" *:"#));
        #[derive(Deserialize)]
        struct Keys {
            schema: Option<IgnoredAny>,
            nvbandwidth: Option<nvbandwidth::Json>,
        }
        let (open, first_line) = (self.is_open(), self.first_line);
        let text = std::mem::take(self).text;
        if !OWN_KEY.is_match(&text) {
            return Ok(None);
        }
        let damaged = |how: String| {
            Refusal::Damaged(format!("the JSON that starts on line {first_line} {how}"))
        };
        if open {
            return Err(damaged("is cut off before its end".to_owned()));
        }
        let text = defuse(&text);
        if text.starts_with('[') {
            return saved::read(&text).map(|reports| Some(Document::Saved(reports)));
        }
        let unreadable = |error| damaged(format!("cannot be read: {}", saved::complaint(&error)));
        let keys: Keys = serde_json::from_str(&text).map_err(unreadable)?;
        Ok(Some(match (keys.schema, keys.nvbandwidth) {
            (Some(_), _) => Document::Saved(saved::read(&text)?),
            (None, Some(document)) => Document::Nvbandwidth(document),
            (None, None) => Document::Nccl(serde_json::from_str(&text).map_err(unreadable)?),
        }))
    }
}
