//! The benchmark's table and CSV files.

use std::path::Path;

use anyhow::{Context, Result};

use super::median;
use crate::output::Output;
use crate::say;

const COLLECTIVE_COLUMNS: &[&str] =
    &["peer", "op", "algo", "dtype", "world", "tokens", "hidden", "microseconds"];

/// The benchmark's CSV files, each with its columns.
const FILES: [(&str, &[&str]); 4] = [
    ("allreduce.csv", COLLECTIVE_COLUMNS),
    ("back_to_back.csv", COLLECTIVE_COLUMNS),
    (
        "single_gpu.csv",
        &["peer", "op", "variant", "timing", "elements", "microseconds", "gb_per_s"],
    ),
    ("host.csv", &["figure", "value", "unit"]),
];

/// One collective at one size, with its times per call in microseconds.
pub(super) struct Row {
    pub op: String,
    pub algo: String,
    pub world: usize,
    pub tokens: usize,
    pub hidden: usize,
    pub samples: Vec<f64>,
    /// The elements that differ from the reference, over all ranks.
    pub wrong: usize,
}

/// One operation on one GPU, in the same way.
pub(super) struct SingleRow {
    pub op: String,
    pub len: usize,
    /// Read and written by one call.
    pub bytes: usize,
    pub samples: Vec<f64>,
    pub wrong: usize,
}

pub(super) struct Report {
    /// Like `tables`, in the order of [`FILES`], unless there is no folder for them.
    files: Vec<Output>,
    tables: [csv::Writer<Vec<u8>>; 4],
    /// Whether the rows of the present table go to the second file.
    is_back_to_back: bool,
    wrong_cases: usize,
}

impl Report {
    pub fn new(csv_dir: Option<&Path>) -> Result<Self> {
        let (mut files, mut tables) =
            (Vec::new(), FILES.map(|_| csv::Writer::from_writer(Vec::new())));
        for ((name, columns), table) in FILES.into_iter().zip(&mut tables) {
            table.write_record(columns)?;
            if let Some(dir) = csv_dir {
                std::fs::create_dir_all(dir)
                    .with_context(|| format!("cannot create {}", dir.display()))?;
                files.push(Output::prepare(&dir.join(name))?);
            }
        }
        Ok(Self { files, tables, is_back_to_back: false, wrong_cases: 0 })
    }

    pub fn host_figure(&mut self, name: &str, value: f64, unit: &str) -> Result<()> {
        let [.., host] = &mut self.tables;
        host.serialize((name, format!("{value:.3}"), unit))?;
        say(&format!("# host: {name} {value:.3} {unit}"))
    }

    pub fn begin_back_to_back_table(&mut self, title: &str) -> Result<()> {
        self.begin_table(&format!("{title}, back to back"))?;
        self.is_back_to_back = true;
        Ok(())
    }

    pub fn begin_table(&mut self, title: &str) -> Result<()> {
        self.is_back_to_back = false;
        say(&format!(
            "#\n# bf16, {title}\n# {:>9} {:>6} {:>6} {:>9} {:>9} {:>7} {:>11} {:>11} {:>6}  op",
            "size(B)",
            "tokens",
            "hidden",
            "algo",
            "time(us)",
            "spread",
            "algbw(GB/s)",
            "busbw(GB/s)",
            "#wrong"
        ))
    }

    /// A wrong result gets no line in the CSV file.
    pub fn row(
        &mut self,
        Row { op, algo, world, tokens, hidden, samples, wrong }: Row,
    ) -> Result<()> {
        let ((time, spread), bytes) = (median_and_spread(samples), 2 * tokens * hidden);
        let algorithm_rate = bytes as f64 / time / 1e3;
        // As nccl-tests defines it.
        let bus_rate = algorithm_rate
            * match op.split('_').next() {
                Some("broadcast" | "reduce" | "send") => 1.0,
                Some("allreduce" | "matvec" | "moe") => 2.0 * (world - 1) as f64 / world as f64,
                _ => (world - 1) as f64 / world as f64,
            };
        if wrong == 0 {
            let (table, time) =
                (&mut self.tables[usize::from(self.is_back_to_back)], format!("{time:.2}"));
            let (peer, algo) = if algo == "nccl" { ("nccl", "auto") } else { ("rankfold", &*algo) };
            let dtype = if op.contains("_i32") { "i32" } else { "bf16" };
            table.serialize((peer, &op, &algo, dtype, world, tokens, hidden, time))?;
        } else {
            self.wrong_cases += 1;
        }
        say(&format!(
            "{bytes:>11} {tokens:>6} {hidden:>6} {algo:>9} {time:>9.2} {spread:>6.1}% \
             {algorithm_rate:>11.2} {bus_rate:>11.2} {wrong:>6}  {op}"
        ))
    }

    pub fn begin_single_table(&self) -> Result<()> {
        say(&format!(
            "#\n# one GPU\n# {:>9} {:>9} {:>7} {:>7} {:>6}  op",
            "elements", "time(us)", "spread", "GB/s", "#wrong"
        ))
    }

    /// A wrong result gets no line in the CSV file.
    pub fn single_row(
        &mut self,
        SingleRow { op, len, bytes, samples, wrong }: SingleRow,
    ) -> Result<()> {
        let (time, spread) = median_and_spread(samples);
        let rate = bytes as f64 / time / 1e3;
        if wrong == 0 {
            let ([.., single, _], time, rate) =
                (&mut self.tables, format!("{time:.3}"), format!("{rate:.0}"));
            single.serialize(("rankfold", &op, "cold", "graph", len, time, rate))?;
        } else {
            self.wrong_cases += 1;
        }
        say(&format!("{len:>11} {time:>9.2} {spread:>6.1}% {rate:>7.0} {wrong:>6}  {op}"))
    }

    /// Writes the files, and returns the number of cases that gave a wrong result.
    pub fn finish(self) -> Result<usize> {
        for (file, table) in self.files.into_iter().zip(self.tables) {
            file.commit(&table.into_inner()?)?;
        }
        Ok(self.wrong_cases)
    }
}

/// The spread is the samples' range, as a percentage of their median.
fn median_and_spread(samples: Vec<f64>) -> (f64, f64) {
    let extreme = |pick: fn(f64, f64) -> f64| samples.iter().copied().fold(f64::NAN, pick);
    let range = extreme(f64::max) - extreme(f64::min);
    let time = median(samples);
    (time, 100.0 * range / time)
}
