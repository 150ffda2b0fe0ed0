"use strict";
const table = document.querySelector("#shards table");
if (table) {
  const shards = [...table.tBodies], search = document.querySelector("#shards input");
  const texts = new Map(shards.map(shard => [shard, shard.textContent.toLowerCase()]));
  const collator = new Intl.Collator(undefined, {numeric: true});

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/);
    for (const shard of shards) shard.hidden = !words.every(word => texts.get(shard).includes(word));
    const count = shards.filter(shard => !shard.hidden).length;
    document.querySelector("#shards output").textContent = search.value ? `${count} of ${shards.length}` : "";
  }

  function sortBy(heading) {
    const sign = heading.ariaSort === "ascending" ? -1 : 1, cell = shard => shard.rows[0].cells[heading.cellIndex];
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const compare = "number" in heading.dataset
      ? (a, b) => (a.dataset.v ?? -1) - (b.dataset.v ?? -1)
      : (a, b) => collator.compare(a.textContent, b.textContent);
    table.append(...[...shards].sort((a, b) => sign * compare(cell(a), cell(b))));
  }

  search.addEventListener("input", filter);
  table.addEventListener("click", ({target}) => {
    const row = target.closest("tr");
    if (row?.parentElement === table.tHead) sortBy(target.closest("th"));
    else if (row?.sectionRowIndex === 0) row.parentElement.classList.toggle("open");
  });
  document.addEventListener("click", ({target}) => {
    const link = target.closest("[data-find]");
    if (link) {
      search.value = link.dataset.find;
      filter();
    }
  });
}
