// Typesets document.json. Its strings are only ever shown as text, never evaluated.
#let doc = json("document.json")
#let ink = rgb("#16324f")
#let faint = luma(95)
#let (side, above, below) = (2.1cm, 2cm, 2.2cm)

// Without the time of its making, an unchanged report has the same bytes.
#set document(title: doc.title, author: if doc.authors == "" { () } else { doc.authors }, date: none)
#set page(
  paper: if doc.paper == "letter" { "us-letter" } else { doc.paper },
  margin: (x: side, top: above, bottom: below),
  footer: context text(8pt, faint)[#doc.footer #h(1fr) #counter(page).display("1 of 1", both: true)],
)
#set text(font: ("Libertinus Serif", ..doc.fonts), size: 10.5pt, lang: "en", region: "gb", ligatures: false, hyphenate: false)
#set par(leading: 0.58em, spacing: 0.9em)
#set list(spacing: 0.75em)
#set heading(numbering: "1")
#show heading: set text(13pt, ink)
#show heading: set block(above: 1.5em, below: 0.8em)
#show figure.caption: caption => block(width: 100%, align(left, text(if doc.compact_pt == none { 9pt } else { doc.compact_pt * 0.9pt })[
  *#caption.supplement #context caption.counter.display(caption.numbering).* #caption.body
]))
#show figure: set block(above: 1.2em, below: 1.2em)
#show figure.where(kind: table): set block(breakable: true)
#show figure.where(kind: table): set figure.caption(position: top)
#show figure.where(kind: table): it => {
  show figure.caption: set block(sticky: true)
  it
}

// A document with a page limit has narrow margins and little space.
#let compact = doc.compact_pt != none
#show: body => if not compact { body } else {
  set page(margin: (x: 1.8cm, top: 1.5cm, bottom: 1.8cm))
  set text(doc.compact_pt * 1pt)
  set par(leading: 0.52em, spacing: 0.75em)
  set list(spacing: 0.6em)
  show heading: set text(doc.compact_pt * 1.2pt)
  show heading: set block(above: 1em, below: 0.6em)
  show figure: set block(above: 1em, below: 1em)
  body
}

// A word too long for a line may break anywhere. Boxes allow that without adding characters.
#let plain(string) = {
  for (index, word) in string.split(" ").enumerate() {
    if index > 0 { " " }
    if word.clusters().len() > 36 { word.clusters().map(box).join() } else { word }
  }
}

// Every second piece of a paragraph or an item is code.
#let prose(pieces) = for (index, piece) in pieces.enumerate() {
  if calc.odd(index) { raw(piece) } else { plain(piece) }
}

#let tabulate(part) = {
  set text(9pt, number-width: "tabular")
  set text(doc.compact_pt * 0.9pt) if compact
  let count = part.columns.len()
  let title(column) = {
    strong(column.title)
    if column.unit != "" { linebreak() + text(8pt, faint, column.unit) }
  }
  let wordy = part.columns.any(column => not column.numeric)
  let widths = part.columns.enumerate().map(((index, column)) => {
    let last-text = not column.numeric and part.columns.slice(index + 1).all(c => c.numeric)
    if last-text { 1fr } else { auto }
  })
  table(
    columns: widths,
    column-gutter: if wordy { if compact { 1em } else { 0.6em } } else { 1fr },
    align: part.columns.map(column => if column.numeric { right } else { left }),
    stroke: none,
    inset: (x: 2.5pt, y: 2.6pt),
    table.header(table.hline(stroke: 0.8pt), ..part.columns.map(title), table.hline(stroke: 0.4pt)),
    ..for group in part.groups {
      if group.title != "" {
        let remark = if group.remark != "" { h(0.6em) + " " + text(faint, plain(group.remark)) }
        (table.header(level: 2, table.cell(
          colspan: count, align: left, fill: luma(242), strong(plain(group.title)) + remark,
        )),)
      }
      if group.is_total {
        (table.hline(stroke: 0.4pt),) + group.rows.slice(0, -1).flatten().map(plain)
        group.rows.last().map(cell => strong(plain(cell)))
      } else {
        group.rows.flatten().map(plain)
      }
    },
    table.hline(stroke: 0.8pt),
  )
}

#let head = {
  block(below: 0.9em, text(if compact { doc.compact_pt * 1.7pt } else { 21pt }, ink, weight: "bold", plain(doc.title)))
  block(below: 0.7em, text(faint, doc.subtitle))
  line(length: 100%, stroke: 0.8pt + ink)
}

#let render(parts) = for part in parts {
  if part.kind == "Heading" {
    heading(part.text)
  } else if part.kind == "Paragraph" {
    par(prose(part.pieces))
  } else if part.kind == "Items" {
    list(..part.items.map(item => {
      if item.lead != "" { strong(plain(item.lead)) + " " }
      prose(item.pieces)
    }))
  } else if part.kind == "TextTable" {
    // A short table is not torn over two pages.
    let rows = part.groups.map(group => group.rows.len() + 1).sum(default: 0)
    block(breakable: rows > 16, width: 100%, figure(tabulate(part), kind: table, caption: part.caption))
  } else if part.kind == "Picture" {
    figure(image(part.name + ".svg", width: if compact { doc.compact_pt * 8.8% } else { 96% }, alt: part.caption), caption: part.caption)
  }
}

#head
#render(doc.blocks)
