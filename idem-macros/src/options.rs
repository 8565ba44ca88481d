//! Parsing the attribute's options.

use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::{
    Error, Expr, ExprLit, Ident, Lit, LitStr, Pat, PatType, Path, Result, Token, parse_quote,
};

/// Each option, and an example of its value.
const OPTIONS: [(&str, &str); 17] = [
    ("key", "header(\"Idempotency-Key\")"),
    ("ttl", "\"30m\""),
    ("scope", "user.id"),
    ("fingerprint", "order.total"),
    ("optional", ""),
    ("wait", "\"10s\""),
    ("lease", "\"10s\""),
    ("on_error", "retry"),
    ("on_crash", "retry"),
    ("transaction", "tx"),
    ("lock", "order.id"),
    ("accept_after", "\"2s\""),
    ("replay", "never"),
    ("note", "order.number"),
    ("name", "\"pay\""),
    ("store", "app.idempotency"),
    ("crate", "idem_runtime"),
];

pub(crate) struct Options {
    /// Each option's name, as it was written.
    pub(crate) given: Vec<Ident>,
    pub(crate) key: Option<Key>,
    /// The `token(…)` around the key, if there is one.
    pub(crate) token: Option<Expr>,
    pub(crate) scope: Option<Scope>,
    pub(crate) fingerprint: Option<Fingerprint>,
    pub(crate) optional: bool,
    /// In milliseconds, like the other durations.
    pub(crate) ttl: Option<u64>,
    pub(crate) wait: Option<u64>,
    pub(crate) lease: Option<u64>,
    pub(crate) on_error: Option<OnError>,
    pub(crate) on_crash: Option<OnCrash>,
    pub(crate) transaction: Option<Ident>,
    pub(crate) lock: Option<Expr>,
    pub(crate) accept_after: Option<u64>,
    /// `false` under `replay = never`.
    pub(crate) replays: bool,
    pub(crate) note: Option<Expr>,
    pub(crate) name: Option<LitStr>,
    pub(crate) store: Option<Expr>,
    pub(crate) runtime: Path,
}

pub(crate) enum Key {
    Header(LitStr),
    Value(Expr),
}

pub(crate) enum Scope {
    Credentials(Ident),
    Global(Ident),
    Value(Expr),
}

pub(crate) enum Fingerprint {
    None(Ident),
    Value(Expr),
}

pub(crate) enum OnError {
    Replay,
    Retry,
    RetryIf(Expr),
}

pub(crate) enum OnCrash {
    Refuse,
    Retry,
    Recover(Expr),
}

impl Parse for Options {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let mut options = Self {
            given: Vec::new(),
            key: None,
            token: None,
            scope: None,
            fingerprint: None,
            optional: false,
            ttl: None,
            wait: None,
            lease: None,
            on_error: None,
            on_crash: None,
            transaction: None,
            lock: None,
            accept_after: None,
            replays: true,
            note: None,
            name: None,
            store: None,
            runtime: parse_quote!(::idem_runtime),
        };
        while !input.is_empty() {
            let name = input.call(Ident::parse_any).map_err(|error| {
                Error::new(error.span(), "expected an option, as in `ttl = \"30m\"`")
            })?;
            let (option, example) = OPTIONS
                .into_iter()
                .find(|(option, _)| name == option)
                .ok_or_else(|| unknown(&name))?;
            if options.given.contains(&name) {
                return Err(Error::new(name.span(), format!("`{name}` is given twice; keep one")));
            }
            options.given.push(name.clone());
            match (example.is_empty(), input.parse::<Option<Token![=]>>()?) {
                (true, Some(_)) => {
                    return Err(Error::new(
                        name.span(),
                        format!("`{name}` takes no value; write it alone, or leave it out"),
                    ));
                }
                (false, equals)
                    if equals.is_none() || input.is_empty() || input.peek(Token![,]) =>
                {
                    return Err(Error::new(
                        name.span(),
                        format!("`{name}` needs a value, as in `{name} = {example}`"),
                    ));
                }
                _ => options.set(option, input)?,
            }
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        Ok(options)
    }
}

impl Options {
    /// The header that holds a handler's key, unless an expression does.
    pub(crate) fn key_header(&self) -> Option<LitStr> {
        match &self.key {
            None => Some(parse_quote!("Idempotency-Key")),
            Some(Key::Header(name)) => Some(name.clone()),
            Some(Key::Value(_)) => None,
        }
    }

    /// The expressions that are evaluated and borrowed before the key is claimed.
    pub(crate) fn borrowed_expressions(&self) -> impl Iterator<Item = &Expr> {
        let key = if let Some(Key::Value(key)) = &self.key { Some(key) } else { None };
        let scope = if let Some(Scope::Value(scope)) = &self.scope { Some(scope) } else { None };
        let fingerprint = if let Some(Fingerprint::Value(value)) = &self.fingerprint {
            Some(value)
        } else {
            None
        };
        [key, scope, fingerprint, self.lock.as_ref(), self.note.as_ref(), self.store.as_ref()]
            .into_iter()
            .flatten()
    }

    pub(crate) fn recovery(&self) -> Option<&Expr> {
        if let Some(OnCrash::Recover(recovery)) = &self.on_crash { Some(recovery) } else { None }
    }

    /// Every expression that can use the function's arguments.
    pub(crate) fn expressions(&self) -> impl Iterator<Item = &Expr> {
        let predicate = if let Some(OnError::RetryIf(predicate)) = &self.on_error {
            Some(predicate)
        } else {
            None
        };
        self.borrowed_expressions().chain(self.recovery()).chain(predicate)
    }

    pub(crate) fn is_transaction(&self, argument: &PatType) -> bool {
        matches!(&*argument.pat, Pat::Ident(binding) if Some(&binding.ident) == self.transaction.as_ref())
    }

    fn set(&mut self, option: &str, input: ParseStream<'_>) -> Result<()> {
        match option {
            "key" => {
                let expr = input.parse()?;
                let issued = applied(&expr, "token").cloned();
                self.token = issued.is_some().then(|| expr.clone());
                self.key = Some(key(issued.unwrap_or(expr))?);
            }
            "scope" => self.scope = Some(scope(input.parse()?)),
            "fingerprint" => self.fingerprint = Some(fingerprint(input.parse()?)),
            "optional" => self.optional = true,
            "ttl" => {
                self.ttl = Some(positive(
                    input,
                    "a result kept for no time protects nothing; write, say, \"30m\"",
                )?)
            }
            "wait" => self.wait = Some(millis(input)?.0),
            "lease" => {
                self.lease = Some(positive(
                    input,
                    "a lease of zero counts every body as dead; write, say, \"10s\"",
                )?)
            }
            "on_error" => self.on_error = Some(on_error(&input.parse()?)?),
            "on_crash" => self.on_crash = Some(on_crash(&input.parse()?)?),
            "transaction" => {
                let expr = input.parse()?;
                let name = word(&expr).ok_or_else(|| {
                    Error::new_spanned(
                        &expr,
                        "write the name of an argument, as in `transaction = tx`",
                    )
                })?;
                self.transaction = Some(name.clone());
            }
            "lock" => self.lock = Some(input.parse()?),
            "accept_after" => self.accept_after = Some(millis(input)?.0),
            "replay" => self.replays = replays(&input.parse()?)?,
            "note" => self.note = Some(input.parse()?),
            "name" => self.name = Some(name(&input.parse()?)?),
            "store" => self.store = Some(input.parse()?),
            _ => {
                let path = input.call(Path::parse_mod_style);
                self.runtime = path.map_err(|error| {
                    Error::new(error.span(), "write a path without quotes, as in `crate = my_idem`")
                })?;
            }
        }
        Ok(())
    }
}

fn unknown(name: &Ident) -> Error {
    let written = name.to_string().to_lowercase();
    let names = OPTIONS.map(|(name, _)| name);
    let distance = |option: &&str| strsim::damerau_levenshtein(option, &written);
    let hint = match names
        .into_iter()
        .min_by_key(distance)
        .filter(|nearest| distance(nearest) <= written.len() / 3 + 1)
    {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None => format!("the options are {}", names.join(", ")),
    };
    Error::new(name.span(), format!("unknown option `{name}`; {hint}"))
}

fn key(expr: Expr) -> Result<Key> {
    let Some(argument) = applied(&expr, "header") else { return Ok(Key::Value(expr)) };
    let name =
        string(argument, "write the header's name in quotes, as in `header(\"Idempotency-Key\")`")?;
    let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    if !(1..=1024).contains(&name.value().len()) || !name.value().bytes().all(is_token) {
        return Err(Error::new(
            name.span(),
            "invalid header name; write letters, digits and hyphens, as in \"Idempotency-Key\"",
        ));
    }
    Ok(Key::Header(name))
}

fn scope(expr: Expr) -> Scope {
    match word(&expr) {
        Some(word) if word == "credentials" => Scope::Credentials(word.clone()),
        Some(word) if word == "global" => Scope::Global(word.clone()),
        _ => Scope::Value(expr),
    }
}

fn fingerprint(expr: Expr) -> Fingerprint {
    match word(&expr) {
        Some(word) if word == "none" => Fingerprint::None(word.clone()),
        _ => Fingerprint::Value(expr),
    }
}

fn on_error(expr: &Expr) -> Result<OnError> {
    match (word(expr), applied(expr, "retry_if")) {
        (Some(word), _) if word == "replay" => Ok(OnError::Replay),
        (Some(word), _) if word == "retry" => Ok(OnError::Retry),
        (_, Some(predicate)) => Ok(OnError::RetryIf(predicate.clone())),
        _ => Err(Error::new_spanned(expr, "write `replay`, `retry` or `retry_if(predicate)`")),
    }
}

fn on_crash(expr: &Expr) -> Result<OnCrash> {
    match (word(expr), applied(expr, "recover")) {
        (Some(word), _) if word == "refuse" => Ok(OnCrash::Refuse),
        (Some(word), _) if word == "retry" => Ok(OnCrash::Retry),
        (_, Some(recovery)) => Ok(OnCrash::Recover(recovery.clone())),
        _ => Err(Error::new_spanned(expr, "write `refuse`, `retry` or `recover(expression)`")),
    }
}

fn replays(expr: &Expr) -> Result<bool> {
    match word(expr) {
        Some(word) if word == "never" => Ok(false),
        _ => Err(Error::new_spanned(expr, "write `never`, or leave `replay` out")),
    }
}

fn name(expr: &Expr) -> Result<LitStr> {
    const FORM: &str = "write a name in quotes, as in `name = \"pay\"`";
    let name = string(expr, FORM)?;
    if name.value().is_empty() { Err(Error::new(name.span(), FORM)) } else { Ok(name) }
}

fn millis(input: ParseStream<'_>) -> Result<(u64, Span)> {
    let text = string(&input.parse()?, "write the duration in quotes, as in \"30m\"")?;
    let millis = idem_duration::millis(&text.value());
    Ok((
        millis.map_err(|fix| Error::new(text.span(), format!("invalid duration; {fix}")))?,
        text.span(),
    ))
}

fn positive(input: ParseStream<'_>, if_zero: &str) -> Result<u64> {
    match millis(input)? {
        (0, span) => Err(Error::new(span, if_zero)),
        (millis, _) => Ok(millis),
    }
}

/// Looks through the invisible group that `macro_rules!` puts around a fragment.
fn bare(expr: &Expr) -> &Expr {
    if let Expr::Group(group) = expr { bare(&group.expr) } else { expr }
}

fn string(expr: &Expr, otherwise: &str) -> Result<LitStr> {
    match bare(expr) {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => Ok(text.clone()),
        _ => Err(Error::new_spanned(expr, otherwise)),
    }
}

fn word(expr: &Expr) -> Option<&Ident> {
    if let Expr::Path(path) = bare(expr) { path.path.get_ident() } else { None }
}

/// The argument of `function(argument)`.
fn applied<'e>(expr: &'e Expr, function: &str) -> Option<&'e Expr> {
    match bare(expr) {
        Expr::Call(call) if call.args.len() == 1 && word(&call.func)? == function => {
            call.args.first()
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{select, subsequence};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn options_come_in_any_order_but_once(chosen in subsequence(OPTIONS.to_vec(), 1..15).prop_shuffle()) {
            let write = |(name, value): &(&str, &str)| if value.is_empty() { name.to_string() } else { format!("{name} = {value}") };
            let text = chosen.iter().map(write).collect::<Vec<_>>().join(", ");
            let options: Options = syn::parse_str(&text).unwrap();
            prop_assert_eq!(options.optional, text.contains("optional"));
            prop_assert_eq!(options.ttl, text.contains("ttl").then_some(1_800_000));

            let twice = syn::parse_str::<Options>(&format!("{text}, {}", write(&chosen[0])));
            prop_assert!(twice.is_err_and(|error| error.to_string().contains("twice")));
        }

        #[test]
        fn a_slip_of_one_letter_gets_a_suggestion((name, _) in select(OPTIONS.to_vec()), at: prop::sample::Index) {
            let mut slip = name.to_owned();
            slip.insert(at.index(name.len()), 'z');
            let error = syn::parse_str::<Options>(&slip).err().unwrap().to_string();
            prop_assert!(error.ends_with(&format!("did you mean `{name}`?")), "{}", error);
        }
    }
}
