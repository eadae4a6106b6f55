//! A program's commands and flags, read from its `--help` so that any build of it will do.

use std::path::Path;

use anyhow::Result;
use e2e::binaries;

use super::facts::Facts;

pub(super) async fn of(program: &Path) -> Result<Facts> {
    let (mut facts, mut pending) = (Facts::default(), vec![Vec::new()]);
    while let Some(words) = pending.pop() {
        let mut command = binaries::command(program);
        command.args(&words).arg("--help");
        let prefix: String = words.iter().map(|word| format!("{word}/")).collect();
        for name in read(&binaries::output(command).await?, &prefix, &mut facts) {
            pending.push([words.clone(), vec![name]].concat());
        }
    }
    Ok(facts)
}

/// Adds what one page of help says, and returns the commands that it lists.
fn read(help: &str, prefix: &str, facts: &mut Facts) -> Vec<String> {
    let (mut commands, mut flags, mut heading) = (Vec::new(), Vec::<String>::new(), "");
    for line in help.lines().filter(|line| !line.trim().is_empty()) {
        let text = line.trim_start();
        // Descriptions are indented further than the names that they follow.
        match (line.len() - text.len(), flags.last_mut()) {
            (0, _) => heading = line,
            (2, _) if heading == "Commands:" => commands.extend(text.split(' ').next().map(str::to_owned)),
            _ if heading == "Commands:" => {}
            (2 | 6, _) if text.starts_with('-') => flags.push(text.to_owned()),
            (_, Some(flag)) => *flag += &format!("\n{text}"),
            _ => {}
        }
    }
    commands.retain(|name| name != "help");
    commands.iter().for_each(|name| facts.add(&format!("{prefix}{name}"), "takes", "flags"));
    flags.iter().for_each(|entry| read_flag(entry, prefix, facts));
    commands
}

fn read_flag(entry: &str, prefix: &str, facts: &mut Facts) {
    let usage = entry.split('\n').next().and_then(|line| line.split("  ").next()).unwrap_or_default();
    let (short, usage) = usage.split_once(", ").map_or((None, usage), |(short, long)| (Some(short), long));
    let (name, value) = usage.split_at(usage.find([' ', '[', '=']).unwrap_or(usage.len()));
    let takes = match value.trim_start().chars().next() {
        None => "nothing",
        Some('[') => "an optional value",
        Some(_) => "a value",
    };
    let mut add = |aspect, value: &str| facts.add(&format!("{prefix}{name}"), aspect, value);
    add("takes", takes);
    short.into_iter().for_each(|short| add("alias", short));

    let choices = entry.split("\nPossible values:").skip(1).flat_map(str::lines);
    for choice in choices.filter_map(|line| line.strip_prefix("- ")) {
        add("enum", choice.split(':').next().unwrap_or(choice));
    }
    let joined = entry.replace('\n', " ");
    for (label, text) in joined.split('[').filter_map(|note| note.split_once(']')?.0.split_once(": ")) {
        match label {
            // One with spaces is a description, which may be reworded.
            "default" if !text.contains(' ') => add("default", text),
            "env" => add("env", text.split('=').next().unwrap_or(text)),
            "alias" | "aliases" => text.split(", ").for_each(|alias| add("alias", alias)),
            "possible values" => text.split(", ").for_each(|choice| add("enum", choice)),
            _ => {}
        }
    }
}

#[test]
fn both_layouts_of_help_are_read() {
    let help = "\
Usage: p [OPTIONS]

Commands:
  crds  Print the
        definitions
  help  Print this

Options:
      --mode <MODE>
          Unlike
          --other [alias: --modes]

          Possible values:
          - csi:    One
          - direct: Another

          [env: MODE=x]
          [default: csi]

Process:
      --debug[=<BOOL>]  More [default: the pod's]
      --log <FORMAT>    How [default:
                        text] [possible values: json, text]
  -h, --help            Print help
";
    let want = "\
--debug takes an optional value
--help alias -h
--help takes nothing
--log default text
--log enum json
--log enum text
--log takes a value
--mode alias --modes
--mode default csi
--mode enum csi
--mode enum direct
--mode env MODE
--mode takes a value
crds takes flags
";
    let mut facts = Facts::default();
    assert_eq!(read(help, "", &mut facts), ["crds"]);
    assert_eq!(facts.to_string(), want);
}
