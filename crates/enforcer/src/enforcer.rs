//! Makes the kernel's state that of a list of pods.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use libbpf_rs::{ErrorKind, MapCore, MapFlags, MapHandle};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::cgroups::{self, Cgroup, Tree};
use crate::containers::Containers;
use crate::hits::{Names, Reader, Unnamed};
use crate::layout::{self, number};
use crate::links::{MACHINE, Pins};
use crate::programs::{Family, Programs};
use crate::rules::Digest;
use crate::{Hit, Loss, Rules, self_test, slots};

/// Where an [`Enforcer`] works.
#[derive(Clone, Debug)]
pub struct Options {
    /// The mount of the node's cgroups, or the part of the v2 tree that holds its pods.
    pub cgroup_root: PathBuf,
    /// A folder of its own in a bpf file system.
    pub pin_dir: PathBuf,
    /// Attach the LSM programs once for the machine, as is needed before Linux 6.0, without trying the other way.
    pub machine_lsm: bool,
}

/// A pod that some policy selects.
#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    /// What its cgroup is named after: its UID, or a static pod's config hash.
    pub id: String,
    /// The rules of each of those policies.
    pub policies: Vec<Arc<Rules>>,
    /// Report, but never block.
    pub exempt: bool,
    /// The runtime's ids of the containers in its status. Default denies of `exec` and `open` apply to those, and to
    /// any other after 15 s.
    pub containers: Vec<String>,
}

/// How it went for one pod.
#[derive(Clone, Debug, PartialEq)]
pub enum Placement {
    /// Its rules are in force, as far as the kernel has the programs for them.
    Attached,
    /// The same, but no container is in its cgroup.
    Empty,
    /// It has no cgroup, perhaps not yet.
    NoCgroup,
    /// Any earlier rules are still in force.
    Failed(String),
}

/// The programs and maps of one node. Its calls block, for up to seconds with very long lists.
pub struct Enforcer {
    options: Options,
    pins: Pins,
    tree: Tree,
    network: Programs,
    files: Result<Programs, String>,
    pods: MapHandle,
    containers: Containers,
    reader: Reader,
    names: Names,
    last_look: Instant,
    /// Pods with equal policies share one.
    tries: HashMap<Digest, MapHandle>,
    /// By cgroup: the pod's directory, and the trie that this process gave it.
    slots: HashMap<u64, (Cgroup, Digest)>,
    /// The cgroups that run this process's programs.
    linked: HashSet<u64>,
}

impl Enforcer {
    /// Loads the programs and proves them. What an earlier process pinned stays in force until [`Self::apply`].
    pub fn open(options: Options) -> Result<Self> {
        // Each trie is an open file, and containerd 2 starts with a soft limit of 1,024. Where this is refused,
        // a pod that finds no room says so.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let tree = Tree::new(cgroups::unified(&options.cgroup_root)?)?;
        let pins = Pins::open(&options.pin_dir)?;
        let network =
            Programs::load(Family::Network, &pins.maps).context("the kernel refuses the network programs")?;
        self_test::run(&network, &pins, &tree.root)?;
        Ok(Self {
            files: load_files(&options, &pins, &tree),
            pods: pins.map("pods")?,
            containers: Containers::new(pins.map("containers")?),
            reader: Reader::new(&pins)?,
            names: Names::default(),
            last_look: Instant::now(),
            tries: HashMap::new(),
            slots: HashMap::new(),
            linked: HashSet::new(),
            options,
            pins,
            tree,
            network,
        })
    }

    /// Why `exec` and `open` do not work, if they do not.
    pub fn lsm_fault(&self) -> Option<&str> {
        self.files.as_ref().err().map(String::as_str)
    }

    /// Tries the LSM programs again if they have failed. The next [`Self::apply`] attaches them.
    pub fn retry_lsm(&mut self) {
        if self.files.is_err() {
            self.files = load_files(&self.options, &self.pins, &self.tree);
            self.linked.retain(|_| self.files.is_err());
        }
    }

    /// Replies to TCP connections from these addresses always pass.
    pub fn set_node_addresses(&self, addresses: &[IpAddr]) -> Result<()> {
        let (map, wanted) =
            (self.pins.map("node_addresses")?, addresses.iter().copied().map(layout::address));
        let wanted: HashSet<_> = wanted.collect();
        slots::delete_all(&map, &map.keys().filter(|key| !wanted.contains(key)).collect::<Vec<_>>())?;
        wanted
            .iter()
            .try_for_each(|key| map.update(key, &[1], MapFlags::ANY))
            .context("cannot store the node's addresses")
    }

    /// Gives each of `pods` its rules, and lifts those of all others. The error is about the lifting.
    pub fn apply(&mut self, pods: &[Pod]) -> (Vec<Placement>, Result<()>) {
        let cgroups = self.tree.find(&pods.iter().map(|pod| pod.id.as_str()).collect::<Vec<_>>());
        let found: Vec<_> =
            pods.iter().zip(&cgroups).filter_map(|(pod, cgroup)| Some((pod, cgroup.as_ref()?))).collect();
        let now = Instant::now();
        let mut odd = self.containers.mark(&found, &mut self.tree, &mut self.names, now);
        self.names.age(std::mem::replace(&mut self.last_look, now), now);
        let mut faults = self.swap_tries(&found);
        for (_, cgroup) in &found {
            if let Err(error) = self.link(cgroup) {
                faults.entry(cgroup.id).or_insert(format!("{error:#}"));
            }
        }
        // What could not be read may still be there.
        let lifted = self.tree.take_fault().and_then(|()| {
            self.lift_others(&found.iter().map(|(_, cgroup)| cgroup.id).collect(), faults.is_empty())?;
            self.containers.forget_stale()
        });
        odd.extend(faults.into_iter().map(|(id, fault)| (id, Placement::Failed(fault))));
        let placement = |cgroup: &Option<Cgroup>| match cgroup {
            Some(cgroup) => odd.get(&cgroup.id).cloned().unwrap_or(Placement::Attached),
            None => Placement::NoCgroup,
        };
        (cgroups.iter().map(placement).collect(), lifted)
    }

    /// Whether [`Self::apply`] should be called again within seconds, though nothing changes.
    pub fn awaits_containers(&self) -> bool {
        self.containers.are_starting
    }

    fn swap_tries(&mut self, pods: &[(&Pod, &Cgroup)]) -> HashMap<u64, String> {
        let (mut faults, mut budget) = (HashMap::new(), slots::Budget::default());
        let (mut changed, mut failed) = (Vec::new(), HashMap::<Digest, String>::new());
        for &(pod, cgroup) in pods {
            let policies: Vec<&Rules> = pod.policies.iter().map(Arc::as_ref).collect();
            let digest = slots::digest(&policies, pod.exempt);
            if let Err(fault) = budget.admit(digest, &policies) {
                failed.insert(digest, fault);
            }
            if !self.tries.contains_key(&digest) && !failed.contains_key(&digest) {
                match slots::build(&policies, pod.exempt, 0) {
                    Ok(trie) => _ = self.tries.insert(digest, trie),
                    Err(error) => _ = failed.insert(digest, format!("{error:#}")),
                }
            }
            match failed.get(&digest) {
                Some(fault) => _ = faults.insert(cgroup.id, fault.clone()),
                None if self.slots.get(&cgroup.id).is_some_and(|(_, given)| *given == digest) => {}
                None => changed.push((cgroup, digest)),
            }
        }
        let updates: Vec<_> =
            changed.iter().map(|(cgroup, digest)| (cgroup.id, &self.tries[digest])).collect();
        for (outcome, (cgroup, digest)) in slots::set_all(&self.pods, &updates).into_iter().zip(changed) {
            match outcome {
                Ok(()) => _ = self.slots.insert(cgroup.id, (cgroup.clone(), digest)),
                Err(error) => _ = faults.insert(cgroup.id, format!("{error:#}")),
            }
        }
        faults
    }

    fn link(&mut self, cgroup: &Cgroup) -> Result<()> {
        for programs in [&self.network].into_iter().chain(&self.files) {
            let is_done = self.linked.contains(if programs.family == Family::MachineFiles {
                &MACHINE
            } else {
                &cgroup.id
            });
            if !is_done {
                self.pins.link(programs, cgroup)?;
            }
        }
        self.linked.insert(cgroup.id);
        self.linked.extend(self.files.iter().filter(|it| it.family == Family::MachineFiles).map(|_| MACHINE));
        Ok(())
    }

    /// Until all is `in_force`, what another layout pinned may be all that protects some pod.
    fn lift_others(&mut self, wanted: &HashSet<u64>, in_force: bool) -> Result<()> {
        let is_per_pod = self.files.as_ref().is_ok_and(|it| it.family == Family::Files);
        let needs_machine = !(wanted.is_empty() || (is_per_pod && in_force));
        let is_wanted = |id: u64| wanted.contains(&id) || (id == MACHINE && needs_machine);
        self.slots.retain(|id, _| wanted.contains(id));
        self.linked.retain(|id| is_wanted(*id));
        let used: HashSet<_> = self.slots.values().map(|(_, digest)| digest).collect();
        self.tries.retain(|digest, _| used.contains(digest));
        slots::delete_all(
            &self.pods,
            &self.pods.keys().filter(|key| !wanted.contains(&number(key))).collect::<Vec<_>>(),
        )?;
        self.pins.keep_only(is_wanted)?;
        if in_force { self.pins.drop_other_layouts() } else { Ok(()) }
    }

    /// Readable when a cgroup has appeared, so that [`Self::apply`] may have more to do.
    pub fn cgroup_changes(&self) -> BorrowedFd<'_> {
        self.tree.changes()
    }

    /// Readable when [`Self::first_hits`] has some.
    pub fn hit_arrivals(&self) -> BorrowedFd<'_> {
        self.reader.fd()
    }

    /// A batch of the hits that are sent at once: the first of each kind, and every exec.
    pub fn first_hits(&mut self) -> Result<Vec<Hit>> {
        self.reader.firsts().map(|hits| self.name(hits))
    }

    /// The hits that have only been counted since the last call.
    pub fn repeated_hits(&mut self) -> Result<Vec<Hit>> {
        self.reader.repeats().map(|hits| self.name(hits))
    }

    /// What has been lost since the last call.
    pub fn losses(&mut self) -> Vec<Loss> {
        self.reader.losses()
    }

    fn name(&mut self, hits: Vec<Unnamed>) -> Vec<Hit> {
        let strangers = hits.iter().filter(|(_, container, _)| self.names.get(*container).is_none());
        for pod in strangers.map(|(pod, ..)| *pod).collect::<HashSet<_>>() {
            for (id, name) in
                self.slots.get(&pod).map(|(it, _)| self.tree.containers(&it.path)).unwrap_or_default()
            {
                self.names.note(id, &name, self.last_look);
            }
        }
        let name = |(pod, container, hit): Unnamed| Hit {
            pod: self.names.get(pod),
            container: self.names.get(container).filter(|_| container != pod),
            ..hit
        };
        hits.into_iter().map(name).collect()
    }
}

/// A kernel that does not know LSM programs for cgroups gets those for the machine. One that refuses is not asked again.
fn load_files(options: &Options, pins: &Pins, tree: &Tree) -> Result<Programs, String> {
    let loaded = match (!options.machine_lsm).then(|| Programs::load(Family::Files, &pins.maps)) {
        Some(Err(error)) if error.kind() != ErrorKind::InvalidInput => Err(error),
        Some(Ok(programs)) => Ok(programs),
        _ => Programs::load(Family::MachineFiles, &pins.maps),
    };
    let programs = loaded.map_err(|error| format!("the kernel does not load LSM programs: {error}"))?;
    self_test::run(&programs, pins, &tree.root).map_err(|error| format!("{error:#}"))?;
    Ok(programs)
}
