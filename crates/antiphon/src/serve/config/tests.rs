use clap::{Args, Command, FromArgMatches};

use super::*;

fn command() -> Command {
    Config::augment_args(Command::new("serve"))
}

fn flags(line: &str) -> Config {
    let command = command().mut_args(|arg| arg.env(None)).no_binary_name(true);
    Config::from_arg_matches(&command.try_get_matches_from(line.split_whitespace()).unwrap()).unwrap()
}

fn parse(text: &str) -> anyhow::Result<Config> {
    Ok(File::parse(text)?.serve)
}

fn file(keys: &str) -> Config {
    parse(&format!("[serve]\n{keys}")).unwrap()
}

#[test]
fn every_flag_is_also_a_variable_and_a_key_of_the_file() {
    for arg in command().get_arguments() {
        let name = arg.get_long().unwrap();
        let variable = format!("ANTIPHON_{}", name.to_uppercase().replace('-', "_"));
        assert_eq!(arg.get_env(), Some(variable.as_ref()));
        let word = if name == "inspector" { "off" } else { "1" };
        let in_file =
            [word, "true", &format!("'{word}'")].map(|value| parse(&format!("[serve]\n{name} = {value}")));
        let in_file = in_file.into_iter().flatten().next().unwrap();
        assert_eq!(Config::default().over(in_file), flags(&format!("--{name} {word}")), "{name}");
    }
}

#[test]
fn flags_come_before_the_file() {
    let given = flags("--port 1 --script s.json --drafts on --alias a --alias b");
    let merged = given.over(file("port = 2\nmodel = 'm'\ndrafts = false\nalias = 'c'\nqueue = 3"));
    assert_eq!(merged, flags("--port 1 --script s.json --drafts on --alias a,b --queue 3"));
}

#[test]
fn paths_in_the_file_start_at_its_folder_but_repositories_do_not() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let moved = file("model = 'src:q8_0'\ndata-dir = 'data'").relative_to(folder);
    assert_eq!(Path::new(&moved.model[0].spec), folder.join("src:q8_0"));
    assert_eq!(moved.data_dir, Some(folder.join("data")));
    assert_eq!(file("model = 'org/repo:q8_0'").relative_to(folder), flags("--model org/repo:q8_0"));
}

#[test]
fn a_fault_in_the_file_gives_its_line_and_never_a_key() {
    let fault = |text| parse(text).unwrap_err().to_string();
    assert!(fault("[serve]\n\nprot = 1").starts_with("line 3: unknown field `prot`"));
    for text in
        ["[serve]\napi-key = secret", "[serve]\napi-key = ['secret', 1]", "[serve]\napi-key = 'secret"]
    {
        assert!(fault(text).starts_with("line 2: ") && !fault(text).contains("secret"), "{}", fault(text));
    }
    let headers = fault("[serve.anthropic]\nurl = 'u'\nheaders = 'x-api-key: secret'");
    assert_eq!(headers, "line 3: invalid type: string, expected a map");
}

#[test]
fn values_that_cannot_work_are_refused() {
    let fault = |keys| file(keys).check().unwrap_err().to_string();
    assert!(fault("api-key = ''").starts_with("api-key: "));
    assert!(fault("api-key = \"key\\r\"").starts_with("api-key: "));
    assert!(fault("anthropic = 'u'\nalias = 'a'").starts_with("alias: "));
    assert!(fault("routes = { 'a*b' = 'c' }").ends_with("only stand at the end of a name"));
    assert!(fault("routes = { 'a*' = 'b*' }").starts_with("routes: "));
}

#[test]
fn a_backend_is_a_string_or_a_table_alone_or_in_an_array() {
    let one = ["openai = 'a'", "openai = ['a']", "openai = { url = 'a' }", "[[serve.openai]]\nurl = ['a']"];
    for keys in one {
        assert_eq!(file(keys), flags("--openai a"), "{keys}");
    }
    assert_eq!(file("model = ['a', { spec = 'b' }]"), flags("--model a --model b"));
    assert_eq!(file("bedrock = 'a'"), file("[serve.bedrock]\nregion = 'a'"));
    assert_eq!(file("[serve.vertex]\nregion = 'a'\nproject = 'b'").vertex.len(), 1);
}

#[test]
fn a_fault_in_a_backend_gives_its_line_and_its_cause() {
    let faults = [
        ("kye = 'secret'", "unknown field `kye`"),
        ("key = { variable = 'secret' }", "expected a string, { env"),
        ("key = ['secret']", "expected a string, { env"),
        ("engine = 'vlm'", "unknown variant `vlm`"),
        ("models = { 'a' = 'b*' }", "so \"a\" must too"),
        ("models = {}", "the table is empty"),
        ("models = { qwen2.5 = 'b' }", "a name with a dot needs quotes"),
    ];
    for (line, cause) in faults {
        let fault = parse(&format!("[[serve.openai]]\nurl = 'u'\n{line}")).unwrap_err().to_string();
        assert!(
            fault.starts_with("line 3: ") && fault.contains(cause) && !fault.contains("secret"),
            "{fault}"
        );
    }
}

#[test]
fn an_upstream_on_the_command_line_gets_neither_the_routes_nor_the_key_of_those_in_the_file() {
    let keys = "anthropic = 'theirs'\nanthropic-key = 'k'\nopenai-key = 'o'\nroutes = { a = 'b' }";
    assert_eq!(flags("--anthropic mine").over(file(keys)), flags("--anthropic mine --openai-key o"));
}
