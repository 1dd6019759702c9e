use lopdf::{Dictionary, Stream, dictionary};
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;

/// A PDF in base64 with one page for each of `contents`. `resources` may add objects to it.
fn build(contents: &[&str], resources: impl FnOnce(&mut Document) -> Dictionary) -> String {
    let mut document = Document::with_version("1.5");
    let (tree, resources) = (document.new_object_id(), resources(&mut document));
    let page = |content: &&str| {
        let content = document.add_object(stream(dictionary! {}, content));
        document.add_object(dictionary! {"Type" => "Page", "Parent" => tree, "Contents" => content}).into()
    };
    let kids: Vec<Object> = contents.iter().map(page).collect();
    let pages = dictionary! {"Type" => "Pages", "Count" => kids.len() as i64, "Kids" => kids, "Resources" => resources};
    document.set_object(tree, pages);
    let catalog = document.add_object(dictionary! {"Type" => "Catalog", "Pages" => tree});
    document.trailer.set("Root", catalog);
    let mut bytes = Vec::new();
    document.save_to(&mut bytes).unwrap();
    BASE64_STANDARD.encode(bytes)
}

fn stream(dictionary: Dictionary, content: &str) -> Stream {
    let mut stream = Stream::new(dictionary, content.into());
    stream.compress().unwrap();
    stream
}

fn font(mut font: Dictionary) -> Dictionary {
    font.set("Type", "Font");
    dictionary! {"Font" => dictionary! {"F" => font}}
}

fn helvetica() -> Dictionary {
    font(dictionary! {"Subtype" => "Type1", "BaseFont" => "Helvetica"})
}

pub fn plain(contents: &[&str]) -> String {
    build(contents, |_| helvetica())
}

/// The text of a page that shows `text` in the font `F`.
fn shown(operators: &str, resources: impl FnOnce(&mut Document) -> Dictionary) -> Result<String, Unreadable> {
    let text = text(&build(&[&format!("BT /F 10 Tf {operators} ET")], resources))?;
    Ok(text.strip_prefix("[Page 1]\n").unwrap().trim_end().into())
}

#[test]
fn pages_are_numbered_and_a_picture_leaves_a_note() {
    let pdf =
        plain(&["BT /F 10 Tf (One) Tj ET", "q 600 0 0 800 0 0 cm /Photo Do Q", "BT /F 10 Tf (Three) Tj ET"]);
    assert_eq!(text(&pdf).unwrap(), "[Page 1]\nOne\n\n[Page 2]\n[Picture, not shown]\n\n[Page 3]\nThree\n\n");
}

#[test]
fn positions_make_words_and_lines() {
    let operators =
        "[(ker) 40 (ned) -300 (word)] TJ 0 -12 Td (le) Tj 10 0 Td (tter) Tj 30 0 Td (gap) Tj 12 TL (next) '";
    assert_eq!(shown(operators, |_| helvetica()).unwrap(), "kerned word\nletter gap\nnext");
}

#[test]
fn text_in_a_form_is_read_and_a_form_that_draws_itself_is_refused() {
    let with_form = |content| {
        shown("/X Do", |document| {
            let form = document.add_object(stream(dictionary! {"Subtype" => "Form"}, content));
            let mut resources = helvetica();
            resources.set("XObject", dictionary! {"X" => form});
            resources
        })
    };
    assert_eq!(with_form("BT (Inside) Tj ET").unwrap(), "Inside");
    assert_eq!(with_form("/X Do"), Err(Unreadable::Damaged("its forms nest over 32 deep".into())));
}

#[test]
fn a_span_that_states_its_text_is_believed() {
    let operators = "/Span <</ActualText (right)>> BDC (wr) Tj (ong) Tj EMC (ly) Tj";
    assert_eq!(shown(operators, |_| helvetica()).unwrap(), "rightly");
}

#[test]
fn a_composite_font_is_read_by_its_map_and_never_without_one() {
    const MAP: &str = "/CIDInit /ProcSet findresource begin\n12 dict begin\nbegincmap\n/CMapName /M def\n\
        /CMapType 2 def\n1 begincodespacerange\n<0000> <FFFF>\nendcodespacerange\n\
        3 beginbfchar\n<0041> <732B>\n<0042> <72D7>\n<0043> <05D0>\nendbfchar\nendcmap\n\
        CMapName currentdict /CMap defineresource pop\nend\nend";
    let mapped = |document: &mut Document| {
        let map = document.add_object(stream(dictionary! {}, MAP));
        font(dictionary! {"Subtype" => "Type0", "Encoding" => "Identity-H", "ToUnicode" => map})
    };
    let unmapped = |_: &mut Document| font(dictionary! {"Subtype" => "Type0", "Encoding" => "Identity-H"});
    assert_eq!(shown("<00410042> Tj", mapped).unwrap(), "猫狗");
    assert_eq!(shown("<00410042> Tj", unmapped), Err(Unreadable::Garbled(100)));
    assert_eq!(shown("<00410043> Tj", mapped), Err(Unreadable::Garbled(50)), "right to left");
}

#[test]
fn glyphs_are_read_by_name_and_an_unknown_name_spoils_only_its_own() {
    let names = ["f_i", "uni732B", "eacute", "g77"].map(Object::from);
    let encoding = dictionary! {"Differences" => [&[65.into()], &names[..]].concat()};
    let renamed = |_: &mut Document| font(dictionary! {"Subtype" => "Type1", "Encoding" => encoding.clone()});
    assert_eq!(
        shown("(ABCDefghijklmnopqrstuvwxyz) Tj", renamed).unwrap(),
        "fi猫é\u{FFFD}efghijklmnopqrstuvwxyz"
    );
    assert_eq!(shown("(DDDD) Tj", renamed), Err(Unreadable::Garbled(100)));
}

#[test]
fn a_symbolic_font_is_read_by_the_encoding_in_its_program() {
    let embedded = |program| {
        shown("(A) Tj", |document| {
            let program = document.add_object(stream(dictionary! {}, program));
            font(
                dictionary! {"Subtype" => "Type1", "FontDescriptor" => dictionary! {"Flags" => 4, "FontFile" => program}},
            )
        })
    };
    assert_eq!(embedded("dup 65 /alpha put\ncurrentfile eexec").unwrap(), "α");
    assert_eq!(embedded("currentfile eexec"), Err(Unreadable::Garbled(100)));
}

#[test]
fn a_scan_has_no_text_layer_even_with_a_stamp() {
    let scan = "q 600 0 0 800 0 0 cm /Photo Do Q";
    for content in ["", scan, &format!("{scan} BT /F 9 Tf (Scanned with a phone) Tj ET")] {
        assert_eq!(text(&plain(&[content])), Err(Unreadable::NoText), "{content}");
    }
}

#[test]
fn a_page_that_cannot_be_parsed_to_its_end_is_refused() {
    let broken = shown("(First) Tj ) (Second) Tj", |_| helvetica());
    assert_eq!(broken, Err(Unreadable::Damaged("the content of a page is broken".into())));
}

#[test]
fn size_pages_and_decompression_are_bounded() {
    assert_eq!(text(&"A".repeat((MAX_MB * 3) << 19)), Err(Unreadable::TooLarge));
    assert_eq!(text(&plain(&[""; MAX_PAGES + 1])), Err(Unreadable::TooManyPages));
    // Run-length encoding: two bytes stand for 128 spaces.
    let spaces = |kind: &str, bytes: usize| {
        let dictionary = dictionary! {"Type" => kind, "Subtype" => "Form", "Filter" => "RunLengthDecode"};
        Stream::new(dictionary, [129, b' '].repeat(bytes / 128))
    };
    let bomb = shown("/X Do", |document| {
        dictionary! {"XObject" => dictionary! {"X" => document.add_object(spaces("XObject", MAX_STREAM_BYTES + 128))}}
    });
    assert_eq!(bomb, Err(Unreadable::Inflates));
    ROOM.set(Some(1000));
    let admitted = [512, 512].map(|bytes| admit((1, 0), &mut spaces("ObjStm", bytes).into()).is_some());
    assert_eq!((admitted, ROOM.get()), ([true, false], None));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: proptest::test_runner::RngSeed::Fixed(8), ..Default::default() })]

    #[test]
    fn any_operators_give_clean_text_or_a_refusal(
        content in r"((-?[0-9]{1,20}|/F|\(a\\001b\)|\[\(c\) 9\]|<<>>) ){0,7}(q|Q|cm|BT|Tm|Td|TD|Tf|Tj|TJ|Tz|'|Do|BDC|EMC) ",
        more in prop::collection::vec(r"([0-9] ){0,6}(Q|cm|Tm|EMC|T\*|\(d\) Tj) ", 0..8),
    ) {
        if let Ok(text) = shown(&format!("{content}{}", more.concat()), |_| helvetica()) {
            prop_assert!(!text.contains(|it: char| it.is_control() && it != '\n'), "{text:?}");
        }
    }

    #[test]
    fn a_damaged_file_gives_clean_text_or_a_refusal(damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        let mut bytes = BASE64_STANDARD.decode(plain(&["BT /F 10 Tf (Hello) Tj ET"])).unwrap();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        if let Ok(text) = text(&BASE64_STANDARD.encode(bytes)) {
            prop_assert!(text.starts_with("[Page 1]\n") && !text.contains(char::REPLACEMENT_CHARACTER), "{text:?}");
        }
    }
}

/// Two pages that use a form, marked content, and simple, embedded and composite fonts.
fn varied() -> Document {
    const MAP: &str = "/CIDInit /ProcSet findresource begin\n12 dict begin\nbegincmap\n/CMapName /M def\n\
        /CMapType 2 def\n1 begincodespacerange\n<0000> <FFFF>\nendcodespacerange\n\
        1 beginbfrange\n<0041> <0043> <732B>\nendbfrange\nendcmap\n\
        CMapName currentdict /CMap defineresource pop\nend\nend";
    let pages = [
        "q 1 0 0 1 9 9 cm BT /F 10 Tf 90 Tz [(Ab) -300 (cd)] TJ 0 -12 Td /C 9 Tf <00410042> Tj ET Q /X Do",
        "BT /E 10 Tf 1 0 0 1 5 5 Tm (A) Tj 12 TL /F 8 Tf /Span <</ActualText (right)>> BDC (wrong) ' EMC ET",
    ];
    let numbers = |row: &[i64]| row.iter().map(|&it| Object::Integer(it)).collect::<Vec<Object>>();
    let pdf = build(&pages, |document| {
        let map = document.add_object(stream(dictionary! {}, MAP));
        let program = document.add_object(stream(dictionary! {}, "dup 65 /alpha put\ncurrentfile eexec"));
        let form = dictionary! {"Subtype" => "Form", "Matrix" => numbers(&[1, 0, 0, 1, 0, 0])};
        let form = document.add_object(stream(form, "BT /F 10 Tf (Inside) Tj ET"));
        let encoding = dictionary! {"Differences" => vec![Object::Integer(65), Object::from("eacute")]};
        let simple = dictionary! {
            "Type" => "Font", "Subtype" => "Type1", "Encoding" => encoding,
            "FirstChar" => 65, "Widths" => numbers(&[500, 600])
        };
        let descriptor = dictionary! {"Flags" => 4, "FontFile" => program};
        let embedded = dictionary! {"Type" => "Font", "Subtype" => "Type1", "FontDescriptor" => descriptor};
        let mut widths = numbers(&[66, 67, 900, 65]);
        widths.push(Object::Array(numbers(&[800])));
        let descendant = Object::Dictionary(dictionary! {"DW" => 1000, "W" => widths});
        let composite = dictionary! {
            "Type" => "Font", "Subtype" => "Type0", "Encoding" => "Identity-H",
            "ToUnicode" => map, "DescendantFonts" => vec![descendant]
        };
        let fonts = dictionary! {"F" => simple, "E" => embedded, "C" => composite};
        dictionary! {"Font" => fonts, "XObject" => dictionary! {"X" => form}}
    });
    Document::load_mem(&BASE64_STANDARD.decode(pdf).unwrap()).unwrap()
}

/// Puts a token in the place of a few bytes.
fn scribble(bytes: &mut Vec<u8>, place: Index, pick: Index) {
    const TOKENS: [&str; 12] =
        ["", " ", "(", ">", "[", "<<", "-", "FFFFFFFF", "99999999999999999999", " 0 ", " Q ", " /X Do "];
    let start = place.index(bytes.len() + 1);
    let end = bytes.len().min(start + pick.index(TOKENS.len() * 4) % 4);
    drop(bytes.splice(start..end, pick.get(&TOKENS).bytes()));
}

/// Follows `path` into an object, and spoils what it finds at the end.
fn spoil(object: &mut Object, path: &[Index], pick: Index) {
    let Some((step, rest)) = path.split_first() else {
        let numbers = [0, -1, 256, 1 << 32, i64::MAX, i64::MIN].map(Object::Integer);
        let names = ["Form", "Type0", "Type3", "Pages", "uniD800", "LZWDecode"].map(Object::from);
        let others = [Object::Null, Object::Real(1e30), Object::Array(Vec::new())];
        let references = (1..10).map(|number| Object::Reference((number, 0)));
        let oddities: Vec<_> = numbers.into_iter().chain(names).chain(others).chain(references).collect();
        *object = pick.get(&oddities).clone();
        return;
    };
    let mut children: Vec<&mut Object> = match object {
        Object::Array(items) => items.iter_mut().collect(),
        Object::Dictionary(fields) => fields.iter_mut().map(|(_, it)| it).collect(),
        Object::Stream(stream) if rest.len() > 2 => stream.dict.iter_mut().map(|(_, it)| it).collect(),
        Object::Stream(stream) => {
            let mut content = stream.get_plain_content().unwrap_or_default();
            scribble(&mut content, *step, pick);
            return stream.set_plain_content(content);
        }
        leaf => return spoil(leaf, &[], pick),
    };
    if !children.is_empty() {
        let at = step.index(children.len());
        spoil(children.swap_remove(at), rest, pick);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: proptest::test_runner::RngSeed::Fixed(9), ..Default::default() })]

    /// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` widen the search.
    #[test]
    fn fuzzed_files_give_pages_or_a_refusal(
        changes in prop::collection::vec((any::<Index>(), prop::collection::vec(any::<Index>(), 0..8), any::<Index>()), 1..6),
        packs_objects in any::<bool>(),
        damage in prop::option::weighted(0.25, any::<(Index, Index)>()),
    ) {
        let (mut document, mut bytes) = (varied(), Vec::<u8>::new());
        for (which, path, pick) in changes {
            let at = which.index(document.objects.len());
            spoil(document.objects.values_mut().nth(at).unwrap(), &path, pick);
        }
        // What the writer gives up on is one more broken file.
        let _ = if packs_objects { document.save_modern(&mut bytes) } else { document.save_to(&mut bytes) };
        if let Some((place, pick)) = damage {
            scribble(&mut bytes, place, pick);
        }
        if let Ok(text) = text(&BASE64_STANDARD.encode(bytes)) {
            prop_assert!(text.starts_with("[Page 1]\n"), "{:?}", text);
        }
    }
}
