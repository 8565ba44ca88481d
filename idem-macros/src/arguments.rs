//! Passing the arguments into the body, so that they drop in the order that they would without the
//! attribute: after the body's own variables, and the last one first.
//!
//! A closure drops what it captures in no promised order. So they travel as one nested pair,
//! `(((), b), a)`, which drops in the right order even if the body never runs.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::visit::{self, Visit};
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Expr, Ident, PatIdent, PatType, ReceiverKind, parse_quote};

use crate::expand::local;
use crate::item::{Function, bindings, cfg, condition, is_named, mentions};
use crate::options::{OnError, Options};

#[derive(Default)]
pub(crate) struct Arguments {
    /// Binds the names that the options use. It comes before them.
    pub(crate) for_options: TokenStream,
    /// In the order of their arguments.
    variables: Vec<Variable>,
    /// Makes the body take a `self` that it does not use.
    receiver: TokenStream,
}

/// A whole argument or a part of one, on its way to the body.
struct Variable {
    /// Its `#[cfg]`, if it has one.
    exists: TokenStream,
    allowed: Vec<Attribute>,
    name: Ident,
    /// The statements that bind it in the body.
    bind: TokenStream,
}

/// The lints that an argument allows or expects, for the further bindings of its names.
pub(crate) fn allowed(attrs: &[Attribute]) -> Vec<Attribute> {
    let allowing = attrs.iter().filter(|attr| is_named(attr, "allow") || is_named(attr, "expect"));
    let lints = allowing.filter_map(|attr| Some(&attr.meta.require_list().ok()?.tokens));
    lints.map(|lints| parse_quote!(#[allow(#lints)])).collect()
}

impl Arguments {
    pub(crate) fn new(options: &Options, function: &Function) -> Self {
        let by_value = function
            .sig
            .receiver()
            .filter(|receiver| !matches!(receiver.kind, ReceiverKind::Reference(..)));
        let name = by_value.map(|receiver| Ident::new("self", receiver.self_token.span));
        let name = name.filter(|name| !options.may_keep(name));
        Self {
            receiver: name.map(|name| quote!(let _ = &#name;)).unwrap_or_default(),
            ..Self::default()
        }
    }

    /// Adds `argument`, whose whole value is in the variable `value`. If it `is_used` apart from the
    /// options, no lint says otherwise.
    pub(crate) fn add(
        &mut self,
        options: &Options,
        argument: &PatType,
        value: &Ident,
        is_used: bool,
    ) {
        let PatType { attrs, pat, .. } = argument;
        let exists = cfg(&condition(attrs), None);
        let names = bindings(argument);
        let whole = local("whole");
        let allowed = allowed(attrs);
        if !options.expressions().any(|expr| mentions(expr.to_token_stream(), &names)) {
            let uses = names.iter().filter(|name| is_used && !name.to_string().starts_with('_'));
            let bind = quote!(#exists let mut #whole = #value; #(#attrs)* let #pat = #whole; #exists { #(let _ = &#uses;)* });
            return self.variables.push(Variable { exists, allowed, name: value.clone(), bind });
        }

        let mut pat = pat.clone();
        let mut travelling = Travelling { options, bindings: Vec::new() };
        travelling.visit_pat_mut(&mut pat);
        self.for_options.extend(
            quote!(#exists let mut #whole = #value; #exists #(#allowed)* let #pat = #whole;),
        );
        for PatIdent { mutability, ident, .. } in travelling.bindings {
            let bind = quote!(#exists #(#allowed)* let #mutability #ident = #ident; #exists let _ = &#ident;);
            self.variables.push(Variable {
                exists: exists.clone(),
                allowed: allowed.clone(),
                name: ident,
                bind,
            });
        }
    }

    /// Moves the variables into the pair.
    pub(crate) fn pack(&self) -> TokenStream {
        let pair = local("arguments");
        let steps = self
            .variables
            .iter()
            .rev()
            .map(|Variable { exists, name, .. }| quote!(#exists let #pair = (#pair, #name);));
        quote!(let #pair = (); #(#steps)*)
    }

    /// Moves them out again, for `recover` to see.
    pub(crate) fn unpack(&self) -> TokenStream {
        self.unpack_with(|_| None)
    }

    /// Moves them out, and binds them as the function declares.
    pub(crate) fn unpack_for_body(&self) -> TokenStream {
        let receiver = &self.receiver;
        let unpack = self.unpack_with(|bind| Some(bind));
        quote!(#receiver #unpack)
    }

    fn unpack_with(&self, then: impl Fn(&TokenStream) -> Option<&TokenStream>) -> TokenStream {
        let pair = local("arguments");
        let steps = self.variables.iter().map(|Variable { exists, allowed, name, bind }| {
            let then = then(bind);
            quote!(#exists #(#allowed)* let (#pair, #name) = #pair; #then)
        });
        quote!(let #pair = #pair; #(#steps)*)
    }
}

/// Finds a pattern's names that can travel, and takes their `mut` with them.
struct Travelling<'o> {
    options: &'o Options,
    bindings: Vec<PatIdent>,
}

impl VisitMut for Travelling<'_> {
    fn visit_pat_ident_mut(&mut self, binding: &mut PatIdent) {
        if binding.by_ref.is_none() && !self.options.may_keep(&binding.ident) {
            self.bindings.push(binding.clone());
            binding.mutability = None;
        }
        visit_mut::visit_pat_ident_mut(self, binding);
    }
}

impl Options {
    /// Whether an option may move from `name`, or still needs it after the body. Such a variable is
    /// left for the body to capture as it needs, and is dropped after the others.
    fn may_keep(&self, name: &Ident) -> bool {
        let names = std::slice::from_ref(name);
        let is_in_predicate = matches!(&self.on_error, Some(OnError::RetryIf(predicate)) if mentions(predicate.to_token_stream(), names));
        let mut moves = Moves { names, is_found: false };
        self.borrowed_expressions().for_each(|expr| moves.visit_option(expr));
        self.recovery().inspect(|recovery| moves.visit_expr(recovery));
        is_in_predicate || moves.is_found
    }
}

/// Looks for a use of `names` that is not plainly a borrow.
struct Moves<'n> {
    names: &'n [Ident],
    is_found: bool,
}

impl Moves<'_> {
    /// An option borrows its expression, or each member of a tuple.
    fn visit_option(&mut self, expr: &Expr) {
        match expr {
            Expr::Group(group) => self.visit_option(&group.expr),
            Expr::Tuple(tuple) => tuple.elems.iter().for_each(|member| self.visit_option(member)),
            _ => self.visit_borrowed(expr),
        }
    }

    fn visit_borrowed(&mut self, expr: &Expr) {
        match expr {
            Expr::Path(_) => {}
            Expr::Field(field) => self.visit_borrowed(&field.base),
            Expr::Group(group) => self.visit_borrowed(&group.expr),
            _ => self.visit_expr(expr),
        }
    }
}

impl Visit<'_> for Moves<'_> {
    fn visit_expr(&mut self, expr: &Expr) {
        match expr {
            Expr::Reference(reference) if reference.mutability.is_none() => {
                self.visit_borrowed(&reference.expr);
            }
            Expr::Path(_) | Expr::Macro(_) | Expr::Closure(_) | Expr::Async(_) => {
                self.is_found |= mentions(expr.to_token_stream(), self.names);
            }
            _ => visit::visit_expr(self, expr),
        }
    }
}
