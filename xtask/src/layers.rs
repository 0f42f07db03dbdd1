//! The check that imports point down.
//!
//! A crate's top-level modules stand in layers, and a module may name its own layer and those
//! below. A name that `lib.rs` re-exports counts as the module that it comes from.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::process::root;

/// From the bottom up. The modules of one layer may name each other.
type Layers = &'static [&'static [&'static str]];

const CRATES: [(&str, Layers); 2] = [
    (
        "host/src",
        &[
            &["error", "log"],
            &["backend"],
            &["runtime"],
            &["bootstrap"],
            &["transport"],
            &["plan"],
            &["collective"],
            &["comm"],
            &["api"],
            &["train"],
        ],
    ),
    (
        "kernels/src",
        &[
            &["memory"],
            // A kernel's entry makes a `Thread`, and a kernel runs on one.
            &["arch", "kernel"],
            &["unroll"],
            &["num"],
            &["span", "warp"],
            &["block", "codec"],
            &["cluster"],
            &["protocol"],
            &["all_reduce", "family", "slice", "tiles"],
            &["collective"],
            &["norm"],
            &["local"],
            &["catalog"],
        ],
    ),
];

pub fn check() -> Result<()> {
    let mut faults = Vec::new();
    for (folder, layers) in CRATES {
        let source = root().join(folder);
        let krate = Crate::new(layers, &fs::read_to_string(source.join("lib.rs"))?)?;
        for file in rust_files(&source)? {
            let found = krate.faults(file.strip_prefix(&source)?, &fs::read_to_string(&file)?);
            let found = found.with_context(|| file.display().to_string())?;
            faults.extend(found.iter().map(|fault| format!("{}:{fault}", file.display())));
        }
    }
    ensure!(faults.is_empty(), "imports must point down:\n{}", faults.join("\n"));
    Ok(())
}

struct Crate {
    /// The layer of each module, and of each name that is re-exported from one.
    levels: HashMap<String, usize>,
}

impl Crate {
    fn new(layers: Layers, lib: &str) -> Result<Self> {
        let modules = layers
            .iter()
            .enumerate()
            .flat_map(|(at, names)| names.iter().map(move |name| (name.to_string(), at)));
        let mut levels: HashMap<_, _> = modules.collect();
        let tokens = parse(lib)?;
        for item in tokens.split(|token| is(token, ";")) {
            let mut path = item.iter().skip_while(|token| !is(token, "use")).skip(1);
            let Some(&level) = path.next().and_then(|first| levels.get(&first.to_string())) else {
                continue;
            };
            for name in path.last().map(|last| names(last, <[_]>::last)).unwrap_or_default() {
                levels.entry(name.to_string()).or_insert(level);
            }
        }
        Ok(Self { levels })
    }

    /// Each upward path in the file at `path`, after its line number.
    fn faults(&self, path: &Path, text: &str) -> Result<Vec<String>> {
        let path = path.with_extension("");
        let parts: Vec<_> =
            path.iter().map(|part| part.to_string_lossy()).filter(|part| part != "mod").collect();
        if ["lib", "bin"].contains(&&*parts[0]) {
            return Ok(Vec::new());
        }
        let own = *self.levels.get(&*parts[0]).context("its module is in no layer")?;
        let mut named = Vec::new();
        names_at_root(&parse(text)?, parts.len(), &mut named);
        named.retain(|name| self.levels.get(&name.to_string()).is_some_and(|&level| level > own));
        let fault = |name: &TokenTree| {
            format!("{}: `{}` names `{name}`", name.span().start().line, parts[0])
        };
        Ok(named.iter().map(fault).collect())
    }
}

/// Collects the names that follow `crate::`, or as many `super::` as the module is deep.
fn names_at_root(tokens: &[TokenTree], depth: usize, found: &mut Vec<TokenTree>) {
    for (at, token) in tokens.iter().enumerate() {
        if let TokenTree::Group(group) = token {
            let is_module = at >= 2 && is(&tokens[at - 2], "mod");
            names_at_root(&Vec::from_iter(group.stream()), depth + usize::from(is_module), found);
        }
        let segments =
            tokens[at..].chunks_exact(3).take_while(|part| is(&part[1], ":") && is(&part[2], ":"));
        let to_root = match segments.clone().next() {
            Some([first, ..]) if is(first, "crate") => 1,
            _ if segments.take_while(|part| is(&part[0], "super")).count() == depth => depth,
            _ => continue,
        };
        found.extend(
            tokens.get(at + 3 * to_root).map(|next| names(next, <[_]>::first)).unwrap_or_default(),
        );
    }
}

/// The name itself, or one `segment` of each path in `{a::b, c}`.
fn names(token: &TokenTree, segment: fn(&[TokenTree]) -> Option<&TokenTree>) -> Vec<TokenTree> {
    match token {
        TokenTree::Group(list) if list.delimiter() == Delimiter::Brace => {
            let tokens = Vec::from_iter(list.stream());
            tokens.split(|token| is(token, ",")).filter_map(|path| segment(path).cloned()).collect()
        }
        name => vec![name.clone()],
    }
}

fn is(token: &TokenTree, text: &str) -> bool {
    match token {
        TokenTree::Ident(name) => name == text,
        TokenTree::Punct(mark) => text.starts_with(mark.as_char()),
        _ => false,
    }
}

fn parse(text: &str) -> Result<Vec<TokenTree>> {
    let tokens: TokenStream = text.parse().map_err(|error| anyhow!("it is not Rust: {error}"))?;
    Ok(tokens.into_iter().collect())
}

fn rust_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        match entry?.path() {
            path if path.is_dir() => files.extend(rust_files(&path)?),
            path => files.extend(path.extension().is_some_and(|end| end == "rs").then_some(path)),
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn faults(path: &str, text: &str) -> Result<Vec<String>> {
        let lib = "mod low; mod high; pub use high::{a::Tall, Top}; pub use high::deep::Peak; pub use low::Base;";
        Crate::new(&[&["low"], &["high"]], lib)?.faults(Path::new(path), text)
    }

    #[test]
    fn every_way_to_name_a_higher_layer_is_found() {
        for (path, text, name) in [
            ("low.rs", "use crate::high::Thing;", "high"),
            ("low/mod.rs", "use crate::{Base, Top};", "Top"),
            ("low/a.rs", "use crate::{low::b, high::{c, d}};", "high"),
            ("low/a.rs", "fn f() { crate::Peak::new(); }", "Peak"),
            ("low/a.rs", "use crate::Tall;", "Tall"),
            ("low/a.rs", "use super::super::high::Thing;", "high"),
            ("low.rs", "mod tests { use super::super::Top; }", "Top"),
            ("low.rs", "macro_rules! m { () => { $crate::high::f() } }", "high"),
        ] {
            assert_eq!(faults(path, text).unwrap(), [format!("1: `low` names `{name}`")], "{text}");
        }
    }

    #[test]
    fn lower_layers_siblings_and_doc_links_pass() {
        assert!(faults("high/a.rs", "use crate::{Base, Top, low::b};").unwrap().is_empty());
        let text =
            "/// See [`crate::Top`].\nuse super::high;\nmod tests { use super::super::high; }";
        assert!(faults("low/a.rs", text).unwrap().is_empty());
    }

    #[test]
    fn a_module_in_no_layer_is_refused() {
        assert!(faults("new.rs", "").is_err());
    }
}
