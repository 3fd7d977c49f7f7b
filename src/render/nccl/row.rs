//! One size of a table.

use crate::catalog::collective::{Collective, Datatype};
use crate::render::printf::general;
use crate::render::words::printable;
use crate::report::{AllToAllV, Cell, CollectiveRun, CollectiveTiming, TestResult};

pub fn row(test: &TestResult, cell: &Cell) -> String {
    let Some((run, timed)) = test.collective.as_ref().zip(cell.collective.as_ref()) else {
        return String::new();
    };
    let size = cell.size.unwrap_or(0);
    let summary = run.alltoallv.as_ref().filter(|it| it.print_summary);
    let summaries = timed
        .halves()
        .filter_map(|half| Some(rank_summary(summary?, run, size, timed.count, half)));
    format!(
        "{}{size:12}  {:12}  {:>8}  {:>6}  {:6}{}{}\n",
        String::from_iter(summaries),
        timed.count,
        printable(&run.datatype),
        printable(&run.operation),
        run.root.map_or(-1, |root| root as i64),
        String::from_iter(timed.halves().map(|it| half(it, run))),
        (timed.timestamp.as_ref()).map_or_default(|it| format!("{:>21}", printable(it))),
    )
}

fn half(timing: &CollectiveTiming, run: &CollectiveRun) -> String {
    let wrong = (timing.wrong).map_or("  N/A".into(), |it| format!("{:>6}", general(it as f64, 6)));
    let mut columns = vec![
        fitted(timing.cpu_microseconds.unwrap_or(timing.microseconds), 7),
        fitted(timing.algbw, 6),
        fitted(timing.busbw, 6),
        wrong,
    ];
    if let Some(it) = run.iterations(timing) {
        columns.extend([it.least, it.most, it.p99, it.variation_percent()].map(|it| fitted(it, 7)));
    }
    format!("  {}", columns.join("  "))
}

/// nccl-tests prints this within the row, which no parser can read. We print it above.
fn rank_summary(
    pattern: &AllToAllV,
    run: &CollectiveRun,
    size: u64,
    count: u64,
    half: &CollectiveTiming,
) -> String {
    let (ranks, microseconds) = (run.gpus.len(), half.microseconds);
    let mode = match &pattern.matrix {
        Some(it) => format!(
            "matrix nranks={ranks} matrix_dim={} scale={:.3}",
            it.dimension, it.scale
        ),
        None => {
            let element = Datatype::named(&run.datatype).map_or(1, Datatype::bytes);
            let total = count.saturating_mul(element).saturating_mul(ranks as u64);
            format!(
                "generated nranks={ranks} total_bytes={total} spread={:.3}",
                pattern.spread.unwrap_or(1.0)
            )
        }
    };
    let line = |rank: usize| {
        let listed = pattern
            .matrix
            .as_ref()
            .and_then(|it| it.rank_bytes.get(rank));
        let [sent, received] = listed.copied().unwrap_or([size; 2]);
        let algbw = sent.max(received) as f64 / microseconds / 1e3;
        let busbw = algbw * Collective::AllToAllV.factors(ranks).1;
        format!(
            "#   rank={rank} send_bytes={sent} recv_bytes={received} alg_bw={algbw:.2} bus_bw={busbw:.2}\n"
        )
    };
    let lines = String::from_iter((0..ranks).map(line));
    format!(
        "# NCCL_TESTS_ALLTOALLV_PRINT_SUMMARY: mode={mode} time_usec={microseconds:.2}\n{lines}"
    )
}

/// With as many as two decimals, or else an exponent.
fn fitted(value: f64, width: usize) -> String {
    let forms = [2, 1, 0].map(|decimals| format!("{value:width$.decimals$}"));
    let fitting = forms.into_iter().find(|form| form.len() <= width);
    fitting.unwrap_or_else(|| format!("{:>width$}", scientific(value, width - 6)))
}

/// C's `%e`.
fn scientific(value: f64, decimals: usize) -> String {
    let text = format!("{value:.decimals$e}");
    let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    format!("{digits}e{:+03}", exponent.parse().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_printed_as_c_prints_them() {
        let times = [7.5, 15_669.72, 104_394.4, 2.3e7].map(|time| fitted(time, 7));
        assert_eq!(times, ["   7.50", "15669.7", " 104394", "2.3e+07"]);
        assert_eq!(fitted(4.2e7, 6), " 4e+07");
        let means = [0.0, 437.901_26, 12.0, 2e6, 1_234_567.0, 0.000_012_5].map(|it| general(it, 6));
        assert_eq!(
            means,
            ["0", "437.901", "12", "2e+06", "1.23457e+06", "1.25e-05"]
        );
    }
}
