//! The headers and cookies that do not tell callers apart. Every other one does.

use std::sync::LazyLock;

use foldhash::HashSet;

use crate::Idempotency;

pub(super) static BUILT_IN: LazyLock<Ignored> = LazyLock::new(|| Ignored {
    headers: Names::parse(include_str!("ignored_headers.txt")),
    cookies: Names::parse(include_str!("ignored_cookies.txt")),
});

#[derive(Clone, Default)]
pub(crate) struct Ignored {
    pub(super) headers: Names,
    pub(super) cookies: Names,
}

impl Ignored {
    /// What the application has added to the built-in lists.
    pub(super) fn of(idem: &Idempotency) -> &Self {
        static NOTHING: LazyLock<Ignored> = LazyLock::new(Ignored::default);
        idem.extension().unwrap_or(&NOTHING)
    }
}

#[derive(Clone, Default)]
pub(super) struct Names {
    exact: HashSet<Vec<u8>>,
    /// What stands before and after the `*` of each pattern.
    patterns: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Names {
    fn parse(list: &str) -> Self {
        let mut names = Self::default();
        let lines = list.lines().filter(|line| !line.starts_with('#'));
        lines.flat_map(str::split_whitespace).for_each(|name| names.add(name));
        names
    }

    fn add(&mut self, name: &str) {
        match name.split_once('*') {
            Some((start, end)) => self.patterns.push((start.into(), end.into())),
            None => drop(self.exact.insert(name.into())),
        }
    }

    pub(super) fn contains(&self, name: &[u8]) -> bool {
        let matches = |(start, end): &(Vec<u8>, Vec<u8>)| {
            name.strip_prefix(&start[..]).is_some_and(|rest| rest.ends_with(end))
        };
        self.exact.contains(name) || self.patterns.iter().any(matches)
    }
}

impl Idempotency {
    /// Lets a retry differ in the header `name` where keys are bound to credentials. One `*` in
    /// `name` stands for any text.
    ///
    /// Name only a header that cannot tell one caller from another. `host` stands for every header
    /// that names one, and takes it out of the fingerprint too, for a service with several names.
    ///
    /// ```
    /// let idem = idem_runtime::Idempotency::memory().ignore_header("X-Gateway-Hop-*");
    /// ```
    pub fn ignore_header(self, name: &str) -> Self {
        self.with_extension(|added: &mut Ignored| added.headers.add(&name.to_ascii_lowercase()))
    }

    /// Like [`ignore_header`](Self::ignore_header), for a cookie. Case counts in a cookie's name.
    pub fn ignore_cookie(self, name: &str) -> Self {
        self.with_extension(|added: &mut Ignored| added.cookies.add(name))
    }
}
