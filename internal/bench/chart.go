package main

import (
	"fmt"
	"math"
	"strings"
)

// The chart has a row for each cloud and scenario, and a panel for each measure.
const (
	chartWidth  = 960
	chartTop    = 100
	labelWidth  = 200
	panelWidth  = 350
	panelGap    = 36
	rowHeight   = 24
	cloudGap    = 14
	inkColour   = "#1f2328"
	faintColour = "#d8dee4"
)

// marks are SVG shapes around the origin. They differ in form as well as colour,
// and the hollow ones leave those beneath them visible.
var marks = []struct{ name, shape string }{
	{"floor", `<path d="M0 -10V10" stroke="` + inkColour + `" stroke-width="2"/>`},
	{string(perVolume), `<rect x="-5" y="-5" width="10" height="10" fill="none" stroke="#d55e00" stroke-width="1.8"/>`},
	{string(perNode), `<path d="M0 -7L7 0L0 7L-7 0Z" fill="none" stroke="#009e73" stroke-width="1.8"/>`},
	{string(sdkDefaults), `<path d="M0 -7L6.5 5H-6.5Z" fill="none" stroke="#b0559a" stroke-width="1.8"/>`},
	{"attachkit, cap lifted", `<circle r="4" fill="#fff" stroke="#0072b2" stroke-width="1.8"/>`},
	{"attachkit", `<circle r="4.5" fill="#0072b2"/>`},
}

// panel is a logarithmic axis from 10^least to 10^most.
type panel struct {
	title       string
	left        float64
	least, most int
	value       func(cost) float64
}

var panels = []panel{
	{"Cloud calls", labelWidth, 0, 5, func(c cost) float64 { return float64(c.calls) }},
	{"Virtual seconds", labelWidth + panelWidth + panelGap, -2, 3, func(c cost) float64 { return c.time.Seconds() }},
}

func (p panel) x(value float64) float64 {
	return p.left + panelWidth*(math.Log10(value)-float64(p.least))/float64(p.most-p.least)
}

type canvas struct{ strings.Builder }

func (c *canvas) text(x, y float64, attributes, text string) {
	fmt.Fprintf(c, "<text x=\"%.0f\" y=\"%.0f\" %s>%s</text>\n", x, y+4, attributes, text)
}

func (c *canvas) mark(index int, x, y float64) {
	fmt.Fprintf(c, "<use href=\"#mark%d\" x=\"%.1f\" y=\"%.0f\"/>\n", index, x, y)
}

func (c *canvas) line(x1, y1, x2, y2 float64) {
	fmt.Fprintf(c, "<path d=\"M%.0f %.0fL%.0f %.0f\" stroke=\"%s\"/>\n", x1, y1, x2, y2, faintColour)
}

// chart draws every result as SVG.
func chart(results []*result) string {
	var rows canvas
	y := float64(chartTop)
	for _, onCloud := range groupBy(results, func(r *result) string { return r.cloud.name }) {
		rows.line(16, y, chartWidth-24, y)
		y += cloudGap / 2
		rows.text(16, y+rowHeight/2, `font-weight="bold"`, onCloud[0].cloud.name)
		for _, runs := range groupBy(onCloud, func(r *result) string { return r.scenario.name }) {
			rows.row(runs, y+rowHeight/2)
			y += rowHeight
		}
		y += cloudGap / 2
	}

	var c canvas
	fmt.Fprintf(&c, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %.0f" font-family="sans-serif" font-size="13" fill="%s">`+"\n", chartWidth, y+12, inkColour)
	c.WriteString("<title>Calls and time of five scenarios on four simulated clouds</title>\n<defs>\n")
	for i, m := range marks {
		fmt.Fprintf(&c, "<g id=\"mark%d\">%s</g>\n", i, m.shape)
	}
	c.WriteString("</defs>\n<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n")
	x := 24.0
	for i, m := range marks {
		c.mark(i, x, 24)
		c.text(x+13, 24, "", m.name)
		x += 50 + 7*float64(len(m.name))
	}
	for _, p := range panels {
		c.text(p.left+panelWidth/2, chartTop-38, `text-anchor="middle" font-weight="bold"`, p.title+" (log scale, left is better)")
		for power := p.least; power <= p.most; power++ {
			value := math.Pow10(power)
			label := fmt.Sprint(value)
			if power >= 3 {
				label = count(int(value/1000)) + "k"
			}
			c.line(p.x(value), chartTop, p.x(value), y)
			c.text(p.x(value), chartTop-12, `text-anchor="middle" font-size="11"`, label)
		}
	}
	return c.String() + rows.String() + "</svg>\n"
}

// row draws one scenario. Its first run has no cap, so that floor is the cloud's.
func (c *canvas) row(runs []*result, y float64) {
	c.text(labelWidth-18, y, `text-anchor="end"`, runs[0].scenario.name)
	for _, p := range panels {
		c.mark(0, p.x(p.value(runs[0].floor)), y)
		for i, m := range marks {
			for _, r := range runs {
				if r.name == m.name && r.absent == "" {
					c.mark(i, p.x(p.value(r.cost)), y)
				}
			}
		}
	}
}
