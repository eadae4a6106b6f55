//! The values that stand for a file of any process, or of the one that opens it.

use super::{NONE, each_way, mount, opens};
use crate::node::{pod, rules};

#[test]
fn a_wildcard_covers_every_process_and_thread_and_self_only_the_opener() {
    let own = format!("/proc/{}/environ", std::process::id());
    let others = ["/proc/1/environ", "/proc/1/task/1/environ"];
    let owns = ["/proc/self/environ", &own, "/proc/thread-self/environ"];
    let environs = [&others[..], &owns].concat();
    let rest = ["/proc/1/stat", "/proc/1/net/dev", "/proc/mounts", "/proc/uptime", "/1/environ"];
    let files = [&environs[..], &rest].concat();
    for mut machine in each_way() {
        machine.add_files(&["/1/environ"]);
        let _proc = mount(&machine, "proc", "/proc", String::new());
        for (line, refused) in [
            ("open deny /proc/*/environ", &environs[..]),
            ("open deny /proc/self/environ", &owns),
            ("open deny /proc/thread-self/environ", &owns[2..]),
            ("open deny /proc/*/task/*/environ", &[others[1], owns[2]]),
            ("open deny /proc/1/environ", &others[..1]),
            ("open deny /proc/*/net/* /proc/mounts", &rest[1..3]),
            ("open deny /proc/*", &files[..files.len() - 1]),
        ] {
            machine.check(&[line], opens, &files, refused);
        }
        machine.check(&["open deny *", "open allow /proc/*/environ"], opens, &files, &rest);
        machine.check(&["open deny *", "open allow /proc/self/environ"], opens, &environs, &others);
        machine.check(&["open deny /proc/1/*", "open allow /proc/*/environ"], opens, &environs, &others);
        machine.check(
            &["open deny /proc/*/cwd"],
            opens,
            &["/proc/self/cwd", "/proc/1/cwd"],
            &["/proc/self/cwd", "/proc/1/cwd"],
        );
    }
}

#[test]
fn a_finding_names_no_process_id_and_admits_the_file() {
    let files =
        ["/proc/1/stat", "/proc/1/task/1/comm", "/proc/self/status", "/proc/thread-self/comm", "/proc/self"];
    for mut machine in each_way() {
        let _proc = mount(&machine, "proc", "/proc", String::new());
        let found = machine.check(&["open deny *"], opens, &files, &files);
        assert_eq!(
            found,
            [
                "/proc/*/stat",
                "/proc/*/task/*/comm",
                "/proc/self",
                "/proc/self/status",
                "/proc/self/task/*/comm"
            ]
        );
        let lines = ["open deny *", &format!("open allow {}", found.join(" "))];
        assert_eq!(machine.check(&lines, opens, &files, &[]), NONE);
        machine.node.apply(&[pod("web", &[rules(false, &lines)])]);
        assert_eq!(machine.refused("web/main", opens, &files), NONE);
        assert_eq!(machine.seen(), NONE);
    }
}
