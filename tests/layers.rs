//! Holds the modules to the layers that `src/lib.rs` lists, and each library to its folder.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use proc_macro2::{TokenStream, TokenTree};
use walkdir::WalkDir;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");
const LIBRARIES: [(&str, &str); 2] = [("lapin", "broker"), ("sled", "journal")];

/// The number of each top-level module's layer.
fn layers() -> BTreeMap<String, usize> {
    let root = fs::read_to_string(Path::new(SOURCE).join("lib.rs")).unwrap();
    let lines = root.split("\n\n").enumerate().flat_map(|(layer, lines)| lines.lines().map(move |line| (line, layer)));
    lines.filter_map(|(line, layer)| Some((line.strip_prefix("mod ")?.strip_suffix(';')?.into(), layer))).collect()
}

/// Adds the modules that are reached through `crate::`, and the libraries that are named.
fn add_uses(tokens: TokenStream, uses: &mut BTreeSet<String>) {
    let tokens: Vec<_> = tokens.into_iter().collect();
    for start in 0..tokens.len() {
        match &tokens[start..] {
            [TokenTree::Group(group), ..] => add_uses(group.stream(), uses),
            [TokenTree::Ident(root), TokenTree::Punct(_), _, next, ..] if root == "crate" => {
                let TokenTree::Group(list) = next else {
                    uses.insert(next.to_string());
                    continue;
                };
                let list: Vec<_> = list.stream().into_iter().map(|token| token.to_string()).collect();
                uses.extend(list.split(|token| token == ",").filter_map(|path| path.first().cloned()));
            }
            [TokenTree::Ident(name), ..] if LIBRARIES.iter().any(|(library, _)| name == library) => {
                uses.insert(name.to_string());
            }
            _ => {}
        }
    }
}

#[test]
fn a_module_uses_only_the_layers_above_it_and_its_own_libraries() {
    let (layers, mut checked, mut faults) = (layers(), BTreeSet::new(), Vec::new());
    for file in WalkDir::new(SOURCE).into_iter().map(|entry| entry.unwrap().into_path()) {
        let name = file.strip_prefix(SOURCE).unwrap().to_str().unwrap();
        let module = name.split(['/', '.']).next().unwrap();
        let Some(layer) = layers.get(module).filter(|_| name.ends_with(".rs")) else { continue };
        let mut uses = BTreeSet::new();
        add_uses(fs::read_to_string(&file).unwrap().parse().unwrap(), &mut uses);
        for used in uses.into_iter().filter(|used| used != module) {
            let is_foreign = LIBRARIES.iter().any(|(library, home)| used == *library && module != *home);
            if is_foreign || layers.get(&used).is_some_and(|other| other >= layer) {
                faults.push(format!("{name} uses {used}"));
            }
        }
        checked.insert(module.to_owned());
    }
    assert_eq!(checked, layers.into_keys().collect());
    assert_eq!(faults, [""; 0]);
}
