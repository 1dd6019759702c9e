use std::fs;

use antiphon_client::Block;
use serde_json::json;

use super::*;

/// A folder with these files, and room for 100 bytes in a result.
fn bench(files: &[(&str, &str)]) -> (tempfile::TempDir, Arc<Bench>) {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
        fs::write(root.path().join(name), text).unwrap();
    }
    let folder = Folder::new(root.path(), ["config.toml".into()]).unwrap();
    (root, Bench::new(folder.into(), 200, false, false).unwrap())
}

fn arguments<A: DeserializeOwned>(input: Value) -> A {
    serde_json::from_value(input).unwrap()
}

/// The file afterwards, or the error.
fn edited(file: &str, old: &str, new: &str, all: bool) -> String {
    let (root, bench) = bench(&[("f", file)]);
    let edit = Change::Edit(arguments(json!({"path": "f", "old": old, "new": new, "all": all})));
    match edit.apply(&bench.folder) {
        Ok(_) => fs::read_to_string(root.path().join("f")).unwrap(),
        Err(error) => error.to_string(),
    }
}

#[test]
fn an_edit_keeps_line_endings_and_the_byte_order_mark() {
    assert_eq!(edited("\u{feff}a\r\nb\r\nc", "a\nb", "猫\nx\ny", false), "\u{feff}猫\r\nx\r\ny\r\nc");
    assert_eq!(edited("a\r\nb\nc\nd\r\ne\n", "c\n", "x\n", false), "a\r\nb\nx\nd\r\ne\n");
    assert_eq!(edited("a\r\nb\r\nb\r\n", "\r\nb", "", true), "a\r\n");
}

#[test]
fn an_edit_of_any_mix_of_endings_is_the_edit_of_the_plain_text() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut text = |pieces| (0..pieces).map(|_| ["a", "猫", "\n", "\r\n"][random.usize(..4)]).collect();
        let [before, old, after, new]: [String; 4] = [text(8), text(2), text(8), text(3)];
        let plain = |text: &str| text.replace("\r\n", "\n");
        let file = format!("{before}{old}{after}");
        assert_eq!(plain(&edited(&file, &old, &new, true)), plain(&file).replace(&plain(&old), &plain(&new)));
    }
}

#[test]
fn an_edit_must_match_in_exactly_one_place() {
    assert!(edited("abc", "x", "y", false).starts_with("`old` is not in f."));
    assert!(edited("aaa", "aa", "y", false).starts_with("`old` is in f more than once."));
    assert_eq!(edited("abc", "", "y", true), "`old` is empty");
}

#[cfg(unix)]
#[test]
fn a_write_keeps_the_old_files_mode_and_endings_and_makes_folders() {
    use std::os::unix::fs::PermissionsExt;
    let (root, bench) = bench(&[("run", "\u{feff}old\r\n")]);
    let script = root.path().join("run");
    fs::set_permissions(&script, fs::Permissions::from_mode(0o750)).unwrap();
    for path in ["run", "a/b/new"] {
        Change::Write(arguments(json!({"path": path, "content": "x\ny\n"}))).apply(&bench.folder).unwrap();
    }
    assert_eq!(fs::read_to_string(&script).unwrap(), "\u{feff}x\r\ny\r\n");
    assert_eq!(script.metadata().unwrap().permissions().mode() & 0o777, 0o750);
    assert_eq!(fs::read_to_string(root.path().join("a/b/new")).unwrap(), "x\ny\n");
}

#[test]
fn a_long_file_is_read_in_pages_of_whole_lines() {
    let page = |first| read::page("\u{feff}a\r\nbb\r\ncccccccccccccc\r\nd\r\n".as_bytes(), first, 12);
    assert_eq!(page(1).unwrap(), "a\nbb\n[For more, read from line 3.]");
    assert_eq!(page(3).unwrap(), "cccccccccccc\n[This line was cut. For more, read from line 4.]");
    assert_eq!(page(4).unwrap(), "d\n");
    assert_eq!(page(u64::MAX).unwrap_err().to_string(), "it ends at line 4");
}

#[tokio::test]
async fn read_lists_a_folder_and_refuses_what_is_not_text() {
    let (_root, bench) = bench(&[("b/x", ""), ("a", "\0")]);
    let reading = |path| read::run(Arc::clone(&bench), arguments(json!({"path": path})));
    assert_eq!(reading(".").await.unwrap(), Block::text("a\nb/"));
    assert_eq!(format!("{:#}", reading("a").await.unwrap_err()), "cannot read a: it is not text");
}

#[tokio::test]
async fn searches_skip_what_git_ignores_and_what_is_not_the_projects() {
    let skipped = ["target/b.rs", ".git/c.rs", "config.toml"].map(|name| (name, "hit\n"));
    let kept =
        [(".gitignore", "target/\r\n"), ("src/a.rs", "\u{feff}hit\r\nmiss\r\n"), (".ci/d.md", "\nhit")];
    let (root, bench) = bench(&[&skipped[..], &kept, &[("bin", "\0hit\n")]].concat());
    #[cfg(unix)]
    std::os::unix::fs::symlink("target", root.path().join("link")).unwrap();
    let grep = async |input| search::grep(Arc::clone(&bench), arguments(input)).await.unwrap();
    assert_eq!(grep(json!({"pattern": "^hit$"})).await, ".ci/d.md:2:hit\nsrc/a.rs:1:hit\n");
    assert_eq!(grep(json!({"pattern": "hit", "glob": "*.md"})).await, ".ci/d.md:2:hit\n");
    assert_eq!(grep(json!({"pattern": "mis", "path": "src/a.rs"})).await, "src/a.rs:2:miss\n");
    for (pattern, found) in [("*.rs", "src/a.rs\n"), ("./src/*", "src/a.rs\n"), ("../*", "No matches.")] {
        assert_eq!(
            search::glob(Arc::clone(&bench), arguments(json!({"pattern": pattern}))).await.unwrap(),
            found
        );
    }
}

#[tokio::test]
async fn a_search_stops_when_its_result_is_full() {
    let (_root, bench) = bench(&[("f", &"hit\n".repeat(1000))]);
    let found = search::grep(bench, arguments(json!({"pattern": "hit"}))).await.unwrap();
    assert!(found.ends_with("f:12:hit\n[There are more. Narrow the search.]"), "{found}");
}

#[test]
fn output_keeps_both_ends_however_it_arrives() {
    for size in 1..=10 {
        let mut ends = bash::Ends::new(6);
        b"0123456789".chunks(size).for_each(|chunk| ends.push(chunk));
        assert_eq!(ends.into_text(), "012\n[4 bytes left out]\n789");
    }
}
