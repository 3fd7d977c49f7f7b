//! NCCL logs through C's standard output, which our own output and our exit both bypass.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::sync::Once;

use crate::report::words::short_name;

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
    static stderr: *mut libc::FILE;
}

/// Has C write each line as soon as it is whole. Into a pipe it would write blocks that end
/// within a line, and keep the last block to itself. Call it before any thread is started.
pub fn write_log_by_lines() {
    // SAFETY: the C library sets `stdout` before `main`, and nothing has used the stream yet.
    unsafe { libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0) };
}

/// Sends what C code prints to standard error. NCCL notes the stream as it is loaded, so call
/// this first.
pub(super) fn move_to_stderr() {
    static ONCE: Once = Once::new();
    // SAFETY: glibc documents `stdout` as a variable that a program may set. Both streams stay
    // valid, and each thread passes here before it loads NCCL.
    ONCE.call_once(|| unsafe { stdout = stderr });
}

/// Writes a last line that has no end.
pub fn flush_log() {
    // SAFETY: `stdout` is valid for the life of the process, and the call takes its lock.
    unsafe { libc::fflush(stdout) };
}

type Settings = BTreeMap<String, String>;

/// Where the user wants the lines of an NCCL whose log we have taken over.
pub(super) struct UsersLog {
    level: String,
    file: Option<File>,
}

impl UsersLog {
    /// A log on standard output that has what we read, and what the user asked for.
    pub fn settings_for_child(users: &Settings) -> [(&'static str, String); 3] {
        const NEEDED: [&str; 2] = ["INIT", "NET"];
        let is_needed = |it: &&str| NEEDED.contains(&&it.to_uppercase()[..]);
        let wanted = users
            .get("NCCL_DEBUG_SUBSYS")
            .map_or("BOOTSTRAP,ENV", String::as_str);
        let subsystems = match wanted.strip_prefix('^') {
            Some(list) => format!(
                "^{}",
                Vec::from_iter(list.split(',').filter(|it| !is_needed(it))).join(",")
            ),
            None => format!("{wanted},{}", NEEDED.join(",")),
        };
        let level = Some(level(users)).filter(|it| it == "TRACE");
        [
            ("NCCL_DEBUG", level.unwrap_or("INFO".into())),
            ("NCCL_DEBUG_SUBSYS", subsystems),
            ("NCCL_DEBUG_FILE", "/dev/stdout".into()),
        ]
    }

    pub fn new(users: &Settings, process: u32) -> Self {
        let level = level(users);
        let open = |pattern: &String| {
            let system = rustix::system::uname();
            let host = system.nodename().to_string_lossy();
            let host = short_name(&host);
            let expand = |it: &str| it.replace("%h", host).replace("%p", &process.to_string());
            let path = Vec::from_iter(pattern.split("%%").map(expand)).join("%");
            File::options().create(true).append(true).open(path).ok()
        };
        let pattern = users.get("NCCL_DEBUG_FILE");
        Self {
            file: pattern
                .filter(|_| !matches!(&level[..], "" | "VERSION"))
                .and_then(open),
            level,
        }
    }

    pub fn pass_on(&mut self, line: &str) {
        let is_wanted = match &self.level[..] {
            "INFO" | "ABORT" | "TRACE" => true,
            "WARN" => line.contains(" NCCL WARN "),
            _ => false,
        };
        let line = format!("{line}\n");
        let _ = match &mut self.file {
            _ if !is_wanted => Ok(()),
            Some(file) => file.write_all(line.as_bytes()),
            None => std::io::stderr().write_all(line.as_bytes()),
        };
    }
}

fn level(users: &Settings) -> String {
    users
        .get("NCCL_DEBUG")
        .map_or_default(|it| it.to_uppercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_gets_the_lines_of_the_level_asked_for_in_the_file_asked_for() {
        let folder = tempfile::tempdir().unwrap();
        let settings = [
            ("NCCL_DEBUG", "warn".to_owned()),
            ("NCCL_DEBUG_SUBSYS", "^init,COLL".into()),
            (
                "NCCL_DEBUG_FILE",
                format!("{}/%%p.%p", folder.path().display()),
            ),
        ];
        let settings = Settings::from(settings.map(|(name, value)| (name.to_owned(), value)));
        let child = UsersLog::settings_for_child(&settings).map(|it| it.1);
        assert_eq!(child, ["INFO", "^COLL", "/dev/stdout"]);
        let mut log = UsersLog::new(&settings, 77);
        log.pass_on("a NCCL INFO b");
        log.pass_on("c NCCL WARN d");
        let written = std::fs::read_to_string(folder.path().join("%p.77"));
        assert_eq!(written.unwrap(), "c NCCL WARN d\n");
    }
}
