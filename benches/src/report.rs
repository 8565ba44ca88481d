//! Medians and ratios, as Markdown tables and a chart.

use std::fmt::Write;

use crate::apps::Who;

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    PerSecond,
    Micros,
    Bytes,
    Count,
    Seconds,
}

struct Row {
    name: String,
    unit: Unit,
    samples: [Vec<f64>; 3],
}

#[derive(Default)]
pub struct Report {
    rows: Vec<Row>,
    printed: usize,
}

pub fn percentile(samples: &[f64], share: f64) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() as f64 * share) as usize).copied()
}

impl Row {
    fn median(&self, who: Who) -> Option<f64> {
        percentile(&self.samples[who as usize], 0.5)
    }

    /// How many times better idem is than `other`, in each round. A machine's speed drifts, so only
    /// runs that stand side by side are compared.
    fn ratios(&self, other: Who) -> Vec<f64> {
        let rounds = self.samples[Who::Idem as usize].iter().zip(&self.samples[other as usize]);
        let is_rate = self.unit == Unit::PerSecond;
        rounds.map(|(idem, other)| if is_rate { idem / other } else { other / idem }).collect()
    }

    fn against(&self, other: Who) -> Option<f64> {
        percentile(&self.ratios(other), 0.5)
    }

    /// The median ratio to the peer and, if there are several, the lowest and the highest.
    fn times(&self) -> String {
        let mut ratios = self.ratios(Who::Peer);
        ratios.sort_by(f64::total_cmp);
        match (self.against(Who::Peer), &ratios[..]) {
            (Some(median), [low, .., high]) => format!("{median:.2}x ({low:.1}–{high:.1})"),
            (Some(only), _) => format!("{only:.2}x"),
            (None, _) => String::new(),
        }
    }
}

impl Report {
    pub fn add(&mut self, name: impl Into<String>, unit: Unit, who: Who, value: f64) {
        let name = name.into();
        let index = self.rows.iter().position(|row| row.name == name).unwrap_or_else(|| {
            self.rows.push(Row { name, unit, samples: Default::default() });
            self.rows.len() - 1
        });
        self.rows[index].samples[who as usize].push(value);
    }

    /// Prints the rows added since the last call.
    pub fn print(&mut self, group: &str) {
        println!(
            "\n### {group}\n\n| measure | unprotected | idem | peer | against the peer | against unprotected |"
        );
        println!("|---|--:|--:|--:|--:|--:|");
        for row in &self.rows[self.printed..] {
            let [plain, idem, peer] = Who::ALL.map(|who| match (row.median(who), row.unit) {
                (None, _) => String::new(),
                (Some(rate @ 10_000.0..), Unit::PerSecond) => format!("{:.0}k/s", rate / 1000.0),
                (Some(rate), Unit::PerSecond) => format!("{rate:.0}/s"),
                (Some(time @ 1000.0..), Unit::Micros) => format!("{:.1} ms", time / 1000.0),
                (Some(time), Unit::Micros) => format!("{time:.1} µs"),
                (Some(size), Unit::Bytes) => format!("{size:.0} B"),
                (Some(count), Unit::Count) => format!("{count:.0}"),
                (Some(time), Unit::Seconds) => format!("{time:.1} s"),
            });
            let times = row.times();
            let share = row
                .against(Who::Plain)
                .map(|ratio| format!("{:.0}%", ratio * 100.0))
                .unwrap_or_default();
            println!("| {} | {plain} | {idem} | {peer} | {times} | {share} |", row.name);
        }
        self.printed = self.rows.len();
    }

    /// Bars of idem's throughput against the peer's.
    pub fn chart(&self) -> String {
        let rates = self.rows.iter().filter(|row| row.unit == Unit::PerSecond);
        let bars: Vec<_> =
            rates.filter_map(|row| Some((&row.name, row.against(Who::Peer)?))).collect();
        let left = 340.0;
        let height = 50 + 18 * bars.len();
        let scale = 380.0 / bars.iter().map(|(_, ratio)| *ratio).fold(2.0, f64::max);
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='780' height='{height}' font-family='sans-serif' font-size='12'>\n\
             <rect width='780' height='{height}' fill='white'/>\n\
             <text x='10' y='18' font-weight='bold'>Throughput of idem against idempotent 2.0.0</text>\n"
        );
        for times in [1.0, 2.0] {
            let x = left + scale * times;
            _ = writeln!(
                svg,
                "<path d='M{x:.0} 34V{height}' stroke='#bbb'/><text x='{x:.0}' y='30' text-anchor='middle'>{times}x</text>"
            );
        }
        for (index, (name, ratio)) in bars.iter().enumerate() {
            let y = 40 + 18 * index;
            let width = scale * ratio;
            let fill = if *ratio < 1.0 { "#c55" } else { "#47a" };
            _ = writeln!(
                svg,
                "<g transform='translate({left} {y})'><text x='-8' y='11' text-anchor='end'>{name}</text>\
                 <rect width='{width:.0}' height='13' fill='{fill}'/><text x='{:.0}' y='11'>{ratio:.1}x</text></g>",
                width + 5.0
            );
        }
        svg + "</svg>\n"
    }
}
