use super::*;

const STATE: usize = 1000;

fn open(folder: &Path, cap: u64) -> Disk {
    Disk::open(folder, blake3::hash(b"weights"), cap).unwrap()
}

fn header(token: Token) -> Header {
    Header { workspace: Workspace::named("default"), start: 1, tokens: vec![token; 3] }
}

fn write(disk: &mut Disk, token: Token) -> Hash {
    let name = disk.write(&header(token), vec![token as u8; STATE], 0).unwrap();
    disk.wait();
    name
}

fn age(disk: &Disk, name: Hash, hours: u64) {
    let file = File::options().write(true).open(disk.path(name)).unwrap();
    file.set_modified(SystemTime::now() - Duration::from_secs(hours * 3600)).unwrap();
}

#[test]
fn a_file_serves_only_the_engine_that_wrote_it() {
    let folder = tempfile::tempdir().unwrap();
    let name = write(&mut open(folder.path(), 1 << 20), 5);
    let same = open(folder.path(), 1 << 20);
    assert_eq!(same.headers().collect::<Vec<_>>(), [(name, header(5))]);
    assert_eq!(same.read(name).as_deref(), Some(&vec![5; STATE]));
    let other = Disk::open(folder.path(), blake3::hash(b"other weights"), 1 << 20).unwrap();
    assert_eq!(other.headers().count(), 0);
}

#[test]
fn a_file_that_is_cut_or_changed_anywhere_is_not_used() {
    let folder = tempfile::tempdir().unwrap();
    let mut disk = open(folder.path(), 1 << 20);
    let name = write(&mut disk, 5);
    let whole = fs::read(disk.path(name)).unwrap();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x80;
        for damaged in [&flipped, &whole[..at]] {
            fs::write(disk.path(name), damaged).unwrap();
            assert!(disk.headers().all(|found| found == (name, header(5))));
            assert_eq!((disk.read(name), disk.size(name)), (None, None), "byte {at}");
        }
    }
}

#[test]
fn a_sound_file_under_another_name_is_not_used() {
    let folder = tempfile::tempdir().unwrap();
    let mut disk = open(folder.path(), 1 << 20);
    let (first, second) = (write(&mut disk, 1), write(&mut disk, 2));
    fs::rename(disk.path(first), disk.path(second)).unwrap();
    assert_eq!((disk.headers().count(), disk.read(second)), (0, None));
}

#[test]
fn the_least_recently_used_files_go_when_the_cap_is_reached() {
    let folder = tempfile::tempdir().unwrap();
    let mut disk = open(folder.path(), 2500);
    let (first, second) = (write(&mut disk, 1), write(&mut disk, 2));
    age(&disk, first, 2);
    age(&disk, second, 1);
    disk.touch(first);
    let third = write(&mut disk, 3);
    assert_eq!([first, second, third].map(|name| disk.size(name).is_some()), [true, false, true]);
    assert_eq!(disk.write(&header(4), vec![0; STATE], 2000), None);
}

#[test]
fn files_unused_for_a_day_go_and_other_kinds_of_file_stay() {
    let folder = tempfile::tempdir().unwrap();
    let mut disk = open(folder.path(), 1 << 20);
    let (old, recent) = (write(&mut disk, 1), write(&mut disk, 2));
    age(&disk, old, 25);
    age(&disk, recent, 23);
    let notes = folder.path().join("notes.txt");
    File::create(&notes).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let disk = open(folder.path(), 1 << 20);
    assert_eq!([disk.size(old).is_some(), disk.size(recent).is_some(), notes.exists()], [false, true, true]);
}

#[test]
fn a_write_that_fails_only_loses_that_file() {
    let folder = tempfile::tempdir().unwrap();
    let cache = folder.path().join("kv");
    let mut disk = open(&cache, 1 << 20);
    fs::remove_dir(&cache).unwrap();
    let lost = write(&mut disk, 1);
    fs::create_dir(&cache).unwrap();
    let kept = write(&mut disk, 2);
    assert_eq!([lost, kept].map(|name| disk.read(name).is_some()), [false, true]);
}

#[cfg(unix)]
#[test]
fn only_the_owner_can_read_the_cache() {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir().unwrap();
    let mut disk = open(&folder.path().join("kv"), 1 << 20);
    let name = write(&mut disk, 1);
    let modes =
        [disk.folder.clone(), disk.path(name)].map(|path| path.metadata().unwrap().permissions().mode());
    assert_eq!(modes.map(|mode| mode & 0o777), [0o700, 0o600]);
}
